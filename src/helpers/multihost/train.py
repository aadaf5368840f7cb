"""Train a small MLP on every device of every host. Each host runs this same script."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax import serialization
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from helpers import data, multihost, training


def fit(devices: Sequence[Any]) -> dict[str, Any]:
    mesh = Mesh(np.array(devices), ("data",), axis_types=(AxisType.Auto,))
    whole, by_row = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))
    digits = data.load("digits").train
    images = digits.inputs.reshape(len(digits), -1)
    model = nn.Sequential([nn.Dense(64), nn.silu, nn.Dense(10)])

    def create() -> Any:  # the same seed on every host, and so the same weights
        return training.create_state(model, optax.sgd(0.3), images)

    state, losses = jax.jit(create, out_shardings=whole)(), []
    for rows in data.epoch_indices(len(digits), 256):  # the same order on every host
        mine = np.split(rows, jax.process_count())[jax.process_index()]
        batch = jax.make_array_from_process_local_data(by_row, (images[mine], digits.labels[mine]))
        state, metrics = training.train_step(state, *batch)
        losses.append(float(metrics["loss"]))  # waits, so that steps do not queue up
    return {"params": jax.device_get(state.params), "losses": np.array(losses)}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path, help="the file that process 0 writes")
    parser.add_argument("--tpu", action="store_true", help="run as one host of a TPU slice")
    options = parser.parse_args(arguments)
    if options.tpu:
        jax.distributed.initialize()  # a slice tells each host who the others are
    else:
        multihost.join()  # the same call, with explicit loopback addresses

    number = jax.process_index()
    print(f"process {number} has {jax.local_device_count()} of {jax.device_count()} devices")
    result = fit(jax.devices())  # every process must take part
    if number == 0:
        options.result.write_bytes(serialization.msgpack_serialize(result))


if __name__ == "__main__":
    main()
