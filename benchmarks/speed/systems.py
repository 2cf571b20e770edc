"""Potluck and the baselines, behind one interface. Each imports its own library, since no environment has them all."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import queue
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path

import torch

LONG = timedelta(minutes=20)  # for torchft's timeouts, so that a thin link fails none
PORT = 31337
WARMUP = 40  # local steps


def rate_factor(done, steps):
    return max(min((done + 1) / WARMUP, 1 - done / steps), 0)


class Alone:
    """No network at all. `host` is this peer's address, and `first` is how peer 0 or a server is reached."""

    finished = False

    def __init__(self, work, timed, cleanup, rank, peers, **place):
        self.work, self.round, self.address, self._timed = work, 0, None, timed
        size = work.batch_size
        self._batches = (range(start, start + size) for start in itertools.count(rank * size, peers * size))
        self.join(lambda parameters: timed(work.optimizer(parameters)), cleanup, rank=rank, peers=peers, **place)

    def join(self, optimizer, cleanup, **_):
        self.inner = optimizer(list(self.work.model.parameters()))

    def begin(self):
        """After the wait for a race's start."""

    def positions(self):
        return next(self._batches)

    def _clip(self):
        if self.work.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.work.model.parameters(), self.work.max_grad_norm)

    def step(self):
        self._clip()
        self.inner.step()
        self.work.model.zero_grad()

    def weights(self):
        return contextlib.nullcontext()


class Potluck(Alone):
    def join(self, optimizer, cleanup, folder, host, first, client_mode=False, update=None, rank=0, peers=1, **rounds):
        import potluck

        own = {"backup_every_steps": rounds.pop("backup_every_steps", None), **(first or {})}
        self._optimizer = potluck.CollaborativeOptimizer(
            self.work.model,
            optimizer,
            potluck.CollaborativeArguments(**rounds),
            potluck.TrainingPeerArguments(
                output_dir=folder, host_maddrs=[f"/ip4/{host}/tcp/0"], client_mode=client_mode, **own
            ),
            potluck.UpdateArguments(max_grad_norm=self.work.max_grad_norm, **(update or {})),
        )
        cleanup.enter_context(self._optimizer)
        self.address, self.inner = {"initial_peers": self._optimizer.maddrs, "invite": self._optimizer.invite}, None
        self.weights = self._optimizer.shared_weights

    def begin(self):
        """An empty batch, or the wait would count as the first one's time, and the leader would plan for that speed."""
        self._optimizer.take_samples(1)
        self._optimizer.step(batch_size=1, weight=0)

    def positions(self):
        return self._optimizer.take_samples(self.work.batch_size)

    def step(self):
        self._optimizer.step(batch_size=self.work.batch_size)
        self.round, self.finished = self._optimizer.global_step, self._optimizer.finished


class Hivemind(Alone):
    def join(self, optimizer, cleanup, folder, host, first, rank, peers, power_sgd_rank=None, **settings):
        import hivemind
        from hivemind.compression import Float16Compression
        from hivemind.optim.power_sgd_averager import PowerSGDGradientAverager

        multiprocessing.set_start_method("fork", force=True)
        listen = [f"/ip4/{host}/tcp/0"]
        dht = hivemind.DHT(first, host_maddrs=listen, nat_port_map=False, auto_nat=False, wait_timeout=30, start=True)
        if power_sgd_rank:
            settings["grad_averager_factory"] = functools.partial(
                PowerSGDGradientAverager, averager_rank=power_sgd_rank
            )
        template = self.work.optimizer(list(self.work.model.parameters()))
        self._optimizer = hivemind.Optimizer(
            dht=dht,
            run_id="bench",
            params=template.param_groups,
            optimizer=lambda groups: self._timed(type(template)(groups)),
            batch_size_per_step=self.work.batch_size,
            grad_compression=Float16Compression(),
            state_averaging_compression=Float16Compression(),
            averager_opts={"target_group_size": peers, "request_timeout": settings["matchmaking_time"] * 0.8},
            verbose=True,
            **settings,
        )
        self.address, self.inner = list(map(str, dht.get_visible_maddrs())), self._optimizer.opt

    def step(self):
        self._clip()
        self._optimizer.step()
        self.work.model.zero_grad()
        self.round = self._optimizer.local_epoch


class Flower(Alone):
    """FedAvg in fp16. Flower calls its client for each round, so that waits in a thread for the trainer's loop."""

    def join(self, optimizer, cleanup, first, rounds, local_steps, **_):
        from flwr.client import NumPyClient, start_client

        self._parameters, self._rounds, self._local_steps = list(self.work.model.parameters()), rounds, local_steps
        self._optimizer, self.inner, self._done = optimizer(self._parameters), None, 0
        self._averages, self._trained = averages, trained = queue.Queue(), queue.Queue()

        class Client(NumPyClient):
            def fit(self, parameters, config):
                averages.put(parameters)
                return [trained.get()], local_steps, {}

        connection = {"server_address": first, "client": Client().to_client(), "insecure": True}
        threading.Thread(target=start_client, kwargs=connection, daemon=True).start()

    def begin(self):
        self._averages.get(timeout=LONG.seconds)

    def step(self):
        for group in self._optimizer.param_groups:
            group["lr"] = self.work.args.learning_rate * rate_factor(self._done, self._rounds * self._local_steps)
        self._clip()
        self._optimizer.step()
        self.work.model.zero_grad()
        self._done += 1
        if self._done % self._local_steps == 0:
            self._trained.put(torch.nn.utils.parameters_to_vector(self._parameters).detach().half().numpy())
            (average,) = self._averages.get(timeout=LONG.seconds)
            torch.nn.utils.vector_to_parameters(torch.from_numpy(average).float(), self._parameters)
            self.round += 1
            self.finished = self.round == self._rounds


class DiLoCo(Alone):
    def join(self, optimizer, cleanup, folder, host, first, rank, peers, streaming, outer, **settings):
        import torchft
        from torchft.local_sgd import DiLoCo

        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        self.address = first or f"http://{host}:{PORT}"
        if not first:
            lighthouse = Path(sys.executable).with_name("torchft_lighthouse")
            flags = f"--bind {host}:{PORT} --min_replicas {peers} --heartbeat_timeout_ms 600000"
            subprocess.Popen([lighthouse, *flags.split()])  # ends with this peer's process tree
        self._store = torch.distributed.TCPStore(host, PORT + 1, is_master=True, wait_for_workers=False)
        self._manager = torchft.Manager(
            torchft.ProcessGroupGloo(LONG),
            load_state_dict=self.work.model.load_state_dict,
            state_dict=self.work.model.state_dict,
            min_replica_size=peers,
            use_async_quorum=False,
            timeout=LONG,
            quorum_timeout=LONG,
            connect_timeout=LONG,
            rank=0,
            world_size=1,
            store_addr=host,
            store_port=PORT + 1,
            lighthouse_addr=self.address,
            replica_id=str(rank),
            hostname=host,
            heartbeat_interval=timedelta(seconds=5),
            init_sync=False,
        )
        self._fragments = fragments = self.work.fragments if streaming else [self.work.model]
        self.inner = optimizer(list(self.work.model.parameters()))
        outers = [torch.optim.SGD(fragment.parameters(), **outer) for fragment in fragments]
        diloco = DiLoCo(
            self._manager, fragments, self.inner, outers, pin_memory=False, use_bucketization=True, **settings
        )
        cleanup.enter_context(diloco)

    def step(self):
        super().step()
        self.round = self._manager.current_step() // len(self._fragments)
