from tritonclient.grpc import model_config_pb2

from carpool_protos.foreign import message_class


def fields_below(message):
    """All that the wire and the text format know of a message and of those inside it."""
    return {
        field.name: (
            field.number,
            field.type,
            field.is_repeated,
            field.containing_oneof and field.containing_oneof.name,
            field.enum_type and {value.name: value.number for value in field.enum_type.values},
            field.message_type and (field.message_type.full_name, fields_below(field.message_type)),
        )
        for field in message.fields
    }


def test_model_config_has_every_field_that_tritonclient_has():
    ours = message_class("kserve", "inference.ModelConfig").DESCRIPTOR
    assert fields_below(ours) == fields_below(model_config_pb2.ModelConfig.DESCRIPTOR)
