## Connects the agents to a trainer, so that this example runs without the Godot RL Agents plugin.
##
## It speaks the plugin's protocol. In your own game, use the plugin's Sync node in its place.
extends Node

var _trainer := StreamPeerTCP.new()
var _agents: Array[Node] = []
var _ticks_per_decision := int(_option("action_repeat", "8"))
var _ticks := 0
var _owed_reply := ""
var _longest_wait_usec := 0


func _ready() -> void:
	var speedup := float(_option("speedup", "1"))
	Engine.physics_ticks_per_second = int(60 * speedup)
	Engine.time_scale = speedup
	seed(int(_option("env_seed", "1")))
	_agents = get_tree().get_nodes_in_group("AGENT")
	_trainer.connect_to_host("127.0.0.1", int(_option("port", "11008")))
	while _trainer.get_status() == StreamPeerTCP.STATUS_CONNECTING:
		_trainer.poll()
	if _trainer.get_status() == StreamPeerTCP.STATUS_CONNECTED:
		_trainer.set_no_delay(true)


func _physics_process(_delta: float) -> void:
	_ticks += 1
	if _ticks % _ticks_per_decision:
		return
	var was_stepping := _owed_reply == "step"
	if _owed_reply:
		_send_observations(_owed_reply)
	var began := Time.get_ticks_usec()
	_owed_reply = _follow_orders()
	if was_stepping and _owed_reply == "step":
		_longest_wait_usec = maxi(_longest_wait_usec, Time.get_ticks_usec() - began)
	if not _owed_reply:
		print("Longest wait for an action: %.3f s" % (_longest_wait_usec / 1e6))
		set_physics_process(false)
		get_tree().quit()


## Waits until the trainer lets the game go on. Returns the reply that is due then, or "" to quit.
func _follow_orders() -> String:
	while true:
		var order := _receive()
		match order.get("type", "close"):
			"env_info":
				_send_spaces()
			"reset":
				for agent in _agents:
					agent.needs_reset = true
				return "reset"
			"action":
				for index in _agents.size():
					_agents[index].set_action(order["action"][index])
				return "step"
			"close":
				break
	return ""


func _send_spaces() -> void:
	var box := func(agent): return {"obs": {"space": "box", "size": [len(agent.get_obs()["obs"])]}}
	_send({
		"type": "env_info",
		"n_agents": _agents.size(),
		"observation_space": _agents.map(box),
		"action_space": _agents.map(func(agent): return agent.get_action_space()),
		"agent_policy_names": _agents.map(func(agent): return agent.policy_name),
	})


func _send_observations(type: String) -> void:
	_send({
		"type": type,
		"obs": _agents.map(func(agent): return agent.get_obs()),
		"reward": _agents.map(func(agent): return agent.get_reward()),
		"done": _agents.map(func(agent): return agent.done),
		"info": _agents.map(func(agent): return agent.get_info()),
	})
	for agent in _agents:
		agent.reward = 0.0
		agent.done = false


func _send(message: Dictionary) -> void:
	_trainer.put_utf8_string(JSON.stringify(message, "", false))


## Empty if the trainer has gone.
func _receive() -> Dictionary:
	if _trainer.get_status() != StreamPeerTCP.STATUS_CONNECTED:
		return {}
	var header := _trainer.get_data(4)  # This call waits.
	if header[0] != OK:
		return {}
	return JSON.parse_string(_trainer.get_utf8_string(header[1].decode_u32(0)))


static func _option(key: String, default: String) -> String:
	for argument in OS.get_cmdline_args():
		if argument.begins_with("--%s=" % key):
			return argument.get_slice("=", 1)
	return default
