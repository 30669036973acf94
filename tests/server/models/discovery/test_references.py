import gc
import time
from concurrent.futures import ThreadPoolExecutor

from carpool_server.models.discovery.references import references


def test_scripts_are_read_on_several_threads_at_once(tmp_path):
    """A collection in the midst of parsing can run Python, and so let another thread in."""
    script = tmp_path / "model.py"
    script.write_text("import helper\n" + "x = [[f(1)]]\n" * 2000)

    def from_depth(depth):
        return from_depth(depth - 1) if depth else references(script)

    gc.callbacks.append(pause := lambda *_: time.sleep(0.0001))
    try:
        with ThreadPoolExecutor(4) as threads:
            assert all("helper.py" in found for found in threads.map(from_depth, range(4)))
    finally:
        gc.callbacks.remove(pause)
