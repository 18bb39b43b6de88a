from paceline.agents.agent import Algorithm as Algorithm
