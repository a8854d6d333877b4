"""A user's own TorchTrainer. Arguments: a folder, the workers, the GPUs for each, and the config as JSON."""

import json
import sys
from pathlib import Path

from grlora.cluster.session import ray_session

folder, workers, gpus, config = (Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), json.loads(sys.argv[4]))
with ray_session(workers=workers):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    from grlora import train_func

    result = TorchTrainer(
        train_func,
        train_loop_config=config,
        scaling_config=ScalingConfig(num_workers=workers, use_gpu=gpus > 0),
        run_config=RunConfig(name="mine", storage_path=str(folder)),
    ).fit()
    reports = [{"path": checkpoint.path, "metrics": metrics} for checkpoint, metrics in result.best_checkpoints]
    (folder / "reports.json").write_text(json.dumps(reports))
