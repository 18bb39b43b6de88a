## An agent that must go to a coin, and pick it up. That pays 1, and ends the episode.
##
## Time costs a little, and so does grabbing at nothing. A good agent's return is about 0.9.
extends "res://bridge/controller.gd"

const SPEED := 2.0  # The arena runs from -1 to 1.
const REACH := 0.2
const TICKS_PER_EPISODE := 320
const COST_PER_TICK := 0.003
const PIXELS := 90.0

var _place := Vector2.ZERO
var _coin := Vector2.ZERO
var _direction := Vector2.ZERO
var _is_grabbing := false
var _has_succeeded := false
var _ticks := 0


func get_obs() -> Dictionary:
	var to_coin := _coin - _place
	return {"obs": [_place.x, _place.y, to_coin.x, to_coin.y]}


func get_action_space() -> Dictionary:
	return {
		"move": {"action_type": "continuous", "size": 2},
		"grab": {"action_type": "discrete", "size": 2},
	}


func set_action(action) -> void:
	_direction = Vector2(action["move"][0], action["move"][1]).limit_length(1.0)
	_is_grabbing = action["grab"] == 1


func get_reward() -> float:
	return reward


func get_info() -> Dictionary:
	return {"is_success": _has_succeeded} if done else {}


func _physics_process(delta: float) -> void:
	if needs_reset:
		_start_episode()
	if done:  # Stand still until the trainer has seen the new episode.
		return
	_ticks += 1
	_place = (_place + SPEED * delta * _direction).clamp(-Vector2.ONE, Vector2.ONE)
	_has_succeeded = _is_grabbing and _place.distance_to(_coin) < REACH
	reward += 1.0 if _has_succeeded else -COST_PER_TICK * (1.25 if _is_grabbing else 1.0)
	if _has_succeeded or _ticks == TICKS_PER_EPISODE:
		done = true
		_start_episode()
	queue_redraw()


func _draw() -> void:
	draw_rect(Rect2(-PIXELS * Vector2.ONE, 2 * PIXELS * Vector2.ONE), Color.DARK_SLATE_GRAY)
	draw_circle(PIXELS * _coin, 6.0, Color.GOLD)
	draw_circle(PIXELS * _place, 8.0, Color.TOMATO if _is_grabbing else Color.WHITE)


func _start_episode() -> void:
	needs_reset = false
	_place = Vector2(randf_range(-1, 1), randf_range(-1, 1))
	_coin = Vector2(randf_range(-1, 1), randf_range(-1, 1))
	_direction = Vector2.ZERO
	_is_grabbing = false
	_ticks = 0
