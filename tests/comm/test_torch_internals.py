"""The parts of `torch.distributed` that differ between its versions."""

import threading
import time
from datetime import timedelta

import torch.distributed as dist

from fsdp_ema._comm import torch_internals
from ranks import on_ranks


@on_ranks(0)
def test_a_second_way_into_a_tcp_store_answers_while_a_thread_waits_on_the_first():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    shared = dist.PrefixStore("outer", dist.PrefixStore("inner", server))
    first, second = (torch_internals.unblocked_store(shared) for _ in range(2))
    waiting = threading.Thread(
        target=shared.wait, args=(["never"], timedelta(seconds=100)), daemon=True
    )
    waiting.start()
    time.sleep(0.1)
    first.set("key", "value")
    assert second.get("key") == b"value" and waiting.is_alive()
