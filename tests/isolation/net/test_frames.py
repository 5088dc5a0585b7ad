import socket

import trio

from pinfold.isolation.net.frames import FrameSocket
from pinfold.protocols.limits import MB


async def test_an_enclosed_socket_comes_with_its_own_message_or_not_at_all():
    (left, right), (near, far), (unwanted, its_peer) = (socket.socketpair() for _ in range(3))
    with left, right, near, far, its_peer:
        sender, receiver = FrameSocket(left, MB), FrameSocket(right, MB)
        with unwanted:
            sender.send(b"not taken", unwanted)
        sender.send(b"before")
        sender.send(b"with", near)
        sender.send(bytes(MB))
        sender.send(b"held up", near)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(sender.keep_sending)
            assert await receiver.receive() == b"not taken"
            got = [(len(await receiver.receive()), receiver.take_enclosed()) for _ in range(4)]
            nursery.cancel_scope.cancel()
        with got[1][1] as enclosed:
            assert got == [(6, None), (4, enclosed), (MB, None), (7, None)]
            enclosed.send(b"through")
        assert (far.recv(100), its_peer.recv(100)) == (b"through", b"")
