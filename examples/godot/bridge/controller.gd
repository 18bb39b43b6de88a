## The base of an agent. In your own game, extend the plugin's AIController2D in its place.
extends Node2D

var policy_name := "shared_policy"
var reward := 0.0
var done := false
var needs_reset := false


func _ready() -> void:
	add_to_group("AGENT")
