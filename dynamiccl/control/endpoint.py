"""The threads, connections and shared memory that all of a process's groups use together."""

from collections.abc import Callable
from contextlib import ExitStack

from dynamiccl.control.channel import Router
from dynamiccl.transport import sockets
from dynamiccl.transport.executor import Executor
from dynamiccl.transport.loop import Loop
from dynamiccl.transport.mesh import Mesh
from dynamiccl.transport.tester import Tester
from dynamiccl.transport.threads import Pool


class Endpoint:
    """This process on one set of network interfaces. Control messages use the first."""

    def __init__(self, loop: Loop, executor: Executor, interfaces: tuple[str, ...], world_size: int) -> None:
        self.name = sockets.random_name()
        self.listener = sockets.Listener(loop, interfaces, world_size)
        self.router = Router(loop, self.name)
        self.mesh = Mesh(self.name, self.listener, executor.traffic)
        self.tester = Tester(self.name)
        self.listener.handlers = {
            sockets.CONTROL: self.router.accept,
            sockets.LINK: self.mesh.accept,
            sockets.TEST: self.tester.accept,
        }

    def close(self) -> None:
        self.listener.close()
        self.router.close()
        self.mesh.close()
        self.tester.close()

    def abandon(self) -> None:
        links = [link.connection for link in self.mesh.links.values()]
        for each in *self.listener.sockets(), *(each.socket for each in self.router.connections), *links:
            each.close()


class Transport:
    def __init__(self, pool: Pool, on_error: Callable[[BaseException], None], world_size: int) -> None:
        self._world_size = world_size
        self._endpoints: dict[tuple[str, ...], Endpoint] = {}
        with ExitStack() as undo:
            self.loop = Loop(on_error)
            undo.callback(self.loop.close)
            self.executor = Executor(pool)
            undo.callback(self.executor.close)
            pool.reserve(1)
            undo.pop_all()
        pool.submit(self.loop.run)

    def endpoint(self, interfaces: tuple[str, ...]) -> Endpoint:
        if interfaces not in self._endpoints:
            self._endpoints[interfaces] = Endpoint(self.loop, self.executor, interfaces, self._world_size)
        return self._endpoints[interfaces]

    def close(self) -> None:
        self.executor.close()
        for endpoint in self._endpoints.values():
            endpoint.close()
        self.loop.stop()

    def abandon(self) -> None:
        """Closes this process's copies of the sockets and takes no lock, as a forked child must."""
        for endpoint in self._endpoints.values():
            endpoint.abandon()
