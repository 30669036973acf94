from support.models import half_plus_two
from support.servers import serving


def test_a_strict_server_is_unready_until_every_model_has_loaded_once(tmp_path):
    half_plus_two(tmp_path / "good/1/model.onnx")
    broken = tmp_path / "broken/1/model.onnx"
    broken.parent.mkdir(parents=True)
    broken.write_bytes(b"not a model")
    with serving(tmp_path, poll_interval_s=0) as lenient:
        assert lenient.health.is_ready()
    with serving(tmp_path, poll_interval_s=0, strict_start=True) as server:
        assert server.health.why_not_ready() == "a model did not load"
        half_plus_two(broken)
        server.manager.load("broken")
        assert server.health.is_ready()
        server.manager.unload("broken")
        assert server.health.is_ready()
