"""Sends half a second of a tone and then of silence, in chunks of 100 ms."""

import sys

import numpy as np

from carpool_client import Client

RATE = 16_000
tone = np.sin(2 * np.pi * 440 * np.arange(RATE // 2) / RATE)
audio = np.concatenate([tone, np.zeros(RATE // 2)])

with Client(*sys.argv[1:]) as client, client.sequence("loudness") as call:
    for chunk in audio.reshape(10, 1, -1):
        level = call.run({"audio": chunk})["level"].item()
        print(f"{level:.2f} {'#' * round(40 * level)}")
