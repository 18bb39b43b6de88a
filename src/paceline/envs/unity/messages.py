"""The protocol's messages, built from a table so that no generated code ties us to one protobuf.

Only numbers and types matter on the wire. Fields that Paceline never reads are left out.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE, METHOD = "communicator_objects.UnityToExternalProto", "Exchange"
VERSION = "1.5.0"
OK, CLOSING = 200, 400
STEP, RESET = 0, 1

# Each field is "number name type", with [] for a repeated one. A map is a list of its entries.
_MESSAGES = {
    "Message": "1 header Header, 2 output Output, 3 input Input",
    "Header": "1 status int32, 2 message string",
    "Output": "1 step StepOutput, 2 about About",
    "Input": "1 step StepInput, 2 welcome Welcome",
    "About": "2 version string, 5 brains Brain[], 7 package_version string",
    "Welcome": "1 seed int32, 2 version string, 3 package_version string, "
    "4 capabilities Capabilities, 5 num_areas int32",
    "Capabilities": "1 base bool, 2 concatenated_png bool, 3 channel_mapping bool, "
    "4 hybrid_actions bool, 6 variable_length bool, 7 groups bool",
    "StepOutput": "2 infos InfosEntry[], 3 side_channel bytes",
    "InfosEntry": "1 key string, 2 value Infos",
    "Infos": "1 agents Info[]",
    "Info": "7 reward float, 8 done bool, 9 max_step_reached bool, 10 id int32, "
    "11 forbidden bool[], 13 observations Observation[], 14 group_id int32, 15 group_reward float",
    "Observation": "1 shape int32[], 2 compression int32, 3 png bytes, 4 floats Floats, "
    "5 channel_mapping int32[], 6 dimension_properties int32[], 7 is_goal bool, "
    "8 name string",
    "Floats": "1 data float[]",
    "StepInput": "1 actions ActionsEntry[], 4 command int32, 5 side_channel bytes",
    "ActionsEntry": "1 key string, 2 value Actions",
    "Actions": "1 agents Action[]",
    "Action": "1 old_vector float[], 6 continuous float[], 7 discrete int32[]",
    "Brain": "3 old_sizes int32[], 6 old_is_continuous int32, 7 name string, 9 actions ActionSpec",
    "ActionSpec": "1 continuous int32, 2 discrete int32, 3 branches int32[]",
    "DemoMeta": "1 version int32, 3 records int32",
    "DemoRecord": "1 info Info, 2 action Action",
}


def _build() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="unity.proto", package="unity", syntax="proto3")
    kinds = descriptor_pb2.FieldDescriptorProto
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, key, spelling in map(str.split, fields.split(",")):
            kind = spelling.removesuffix("[]")
            label = kinds.LABEL_OPTIONAL if kind == spelling else kinds.LABEL_REPEATED
            field = message.field.add(name=key, number=int(number), label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".unity.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    found = {name: pool.FindMessageTypeByName(f"unity.{name}") for name in _MESSAGES}
    return {name: message_factory.GetMessageClass(kind) for name, kind in found.items()}


CLASSES = _build()
Message = CLASSES["Message"]


def new_message(status: int = OK) -> Any:
    message = Message()
    message.header.status = status
    return message
