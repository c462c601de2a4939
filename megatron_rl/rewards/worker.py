"""A grader's process: `python -m megatron_rl.rewards.worker SOCKET`. It takes the config, and then job after job."""

import os
import pickle
import signal
import socket
import sys

from megatron_rl.rewards.scoring import score
from megatron_rl.utils.lifetime import end_with_parent
from megatron_rl.utils.log_stream import PrintableStream


def serve(descriptor: int) -> None:
    end_with_parent()  # The process must end with the driver even while a grader hangs.
    for number in (signal.SIGTERM, signal.SIGUSR1):  # Slurm signals every process, and it is the driver that acts.
        signal.signal(number, lambda *_: None)
    sys.set_int_max_str_digits(0)
    os.dup2(2, 1)  # What a reward function prints must not end up among a command's results.
    sys.stdout = PrintableStream(sys.stdout)  # Nor must a log that cannot be written fail the reward.
    sys.stderr = PrintableStream(sys.stderr)
    os.set_inheritable(descriptor, False)
    with socket.socket(fileno=descriptor) as connection, connection.makefile("rb") as incoming:
        config = pickle.load(incoming)
        while incoming.peek(1):
            reply = pickle.dumps(score(pickle.load(incoming), config))
            sys.stdout.flush()
            connection.sendall(len(reply).to_bytes(8) + reply)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
