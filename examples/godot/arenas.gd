## Sixteen copies of the arena, in a grid. Each has one agent.
extends Node2D

const Collector := preload("res://collector.gd")
const COLUMNS := 4
const SPACING := 200.0


func _ready() -> void:
	for row in COLUMNS:
		for column in COLUMNS:
			var collector := Collector.new()
			collector.position = SPACING * Vector2(column + 0.5, row + 0.5)
			add_child(collector)
