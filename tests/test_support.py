import threading
import time

import httpx
import pytest

from support import start_proxy


def test_proxy_joins_a_handler_whose_client_timed_out(capfd):
    handler_threads = []

    def respond_late(path, body, forward):
        handler_threads.append(threading.current_thread())
        time.sleep(0.3)
        return 200, {}, {}

    with httpx.Client() as idle_client, start_proxy("unused", respond_late) as url:
        assert idle_client.get(url).status_code == 200
        with pytest.raises(httpx.ReadTimeout):
            httpx.get(url, timeout=httpx.Timeout(10, read=0.05))
    assert handler_threads
    assert not any(thread.is_alive() for thread in handler_threads)
    assert capfd.readouterr().err == ""
