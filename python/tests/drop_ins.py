"""The three drop-ins behind one interface, for the tests of what they have in common."""

import ast
import ctypes
import mmap
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from ferrywire.compat import mori, nixl
from ferrywire.compat.mooncake import TransferEngine

SIZE = 4096


class Side:
    """`offer` registers bytes of `memory` and gives what a peer needs to reach them.

    `start` gives a function that waits for the transfer, and tells whether it succeeded.
    """

    def __init__(self, file=-1):
        self.memory = mmap.mmap(file, SIZE)
        self.base = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

    def write(self, local, remote, length):
        return self.start(False, local, remote, length)()

    def read(self, local, remote, length):
        return self.start(True, local, remote, length)()


class Mooncake(Side):
    def __init__(self, name, file=-1):
        super().__init__(file)
        self.engine, self.threads = TransferEngine(), ThreadPoolExecutor()
        assert self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") == 0

    def offer(self, offset=0, length=SIZE):
        assert self.engine.register_memory(self.base + offset, length) == 0
        return self.base + offset, length

    def release(self, offer):
        assert self.engine.unregister_memory(offer[0]) == 0

    def card(self):
        return f"127.0.0.1:{self.engine.get_rpc_port()}"

    def meet(self, card):
        self.session = card

    def start(self, read, local, remote, length):
        move = self.engine.transfer_sync_read if read else self.engine.transfer_sync_write
        call = self.threads.submit(move, self.session, local[0], remote[0], length)
        return lambda: call.result() == 0


class Nixl(Side):
    def __init__(self, name, file=-1):
        super().__init__(file)
        self.agent = nixl.nixl_agent(name)

    def offer(self, offset=0, length=SIZE):
        self.agent.register_memory([(self.base + offset, length, 0, "")], "DRAM")
        return self.base + offset, length

    def release(self, offer):
        self.agent.deregister_memory(self.agent.get_reg_descs([(*offer, 0, "")], "DRAM"))

    def card(self):
        return self.agent.get_agent_metadata()

    def meet(self, card):
        self.other = self.agent.add_remote_agent(card)

    def prepare(self, read, local, remote, length, notice=b""):
        here = self.agent.prep_xfer_dlist("", [(local[0], length, 0)], "DRAM")
        there = self.agent.prep_xfer_dlist(self.other, [(remote[0], length, 0)], "DRAM")
        operation = "READ" if read else "WRITE"
        return self.agent.make_prepped_xfer(operation, here, [0], there, [0], notice)

    def post(self, handle):
        def finish():
            try:
                while self.agent.check_xfer_state(handle) == "PROC":
                    time.sleep(0.001)
            except (nixl.nixlRemoteDisconnectError, nixl.nixlNotFoundError):
                return False
            return True

        try:
            self.agent.transfer(handle)
        except (nixl.nixlRemoteDisconnectError, nixl.nixlNotFoundError):
            return lambda: False
        return finish

    def start(self, read, local, remote, length):
        try:
            return self.post(self.prepare(read, local, remote, length))
        except nixl.nixlNotFoundError:
            return lambda: False


class Mori(Side):
    def __init__(self, name, file=-1):
        super().__init__(file)
        self.engine = mori.IOEngine(name, mori.IOEngineConfig("127.0.0.1"))
        self.engine.create_backend(mori.BackendType.RDMA)

    def offer(self, offset=0, length=SIZE):
        place = mori.MemoryLocationType.CPU
        return self.engine.register_memory(self.base + offset, length, -1, place).pack()

    def release(self, offer):
        self.engine.deregister_memory(mori.MemoryDesc.unpack(offer))

    def card(self):
        return self.engine.get_engine_desc().pack()

    def meet(self, card):
        self.engine.register_remote_engine(mori.EngineDesc.unpack(card))

    def start(self, read, local, remote, length):
        session = self.engine.create_session(*map(mori.MemoryDesc.unpack, (local, remote)))
        move = session.read if read else session.write
        status = move(0, 0, length, session.allocate_transfer_uid())
        return lambda: status.WaitFor() == mori.StatusCode.SUCCESS


class Far:
    """A side in another process, whose `memory` this one sees even while that is frozen."""

    def __init__(self, start, kind, name="far"):
        file = os.memfd_create("far")
        os.ftruncate(file, SIZE)
        self.memory = mmap.mmap(file, SIZE)
        code = "sys.path.append(sys.argv[1]); import drop_ins; drop_ins.serve(*sys.argv[2:])"
        path = f"/proc/{os.getpid()}/fd/{file}"
        self.process = start(code, os.path.dirname(__file__), kind.__name__, name, path)
        self.whole = self("side.offer()")
        self.card = self("side.card()")
        os.close(file)

    def __call__(self, expression):
        return ast.literal_eval(self.process.ask(expression))


def serve(kind, name, path):
    side = globals()[kind](name, os.open(path, os.O_RDWR))
    for line in sys.stdin:
        print(repr(eval(line, {"side": side})))
