"""Single greedy actions per second from Stable-Baselines3's `predict`."""

import numpy as np
from harness import run_script, serve_measurements
from models import build_model


def serve_predict_rate(library: str, algorithm: str, hidden_sizes: list[int]) -> None:
    model = build_model(library, algorithm, "CartPole-v1", seed=0, net_arch=hidden_sizes)
    observation = np.zeros(4, np.float32)
    serve_measurements(lambda: model.predict(observation, deterministic=True))


if __name__ == "__main__":
    run_script(serve_predict_rate)
