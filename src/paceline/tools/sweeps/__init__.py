"""Many runs, each in a process of its own, on this machine's cores or a cluster's."""
