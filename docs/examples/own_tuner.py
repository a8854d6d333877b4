"""Search the learning rate with your own Ray Tune searcher and scheduler."""

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

import grlora

tuner = tune.Tuner(
    grlora.trainable(preset="quick", set={"method": "gpm"}, mlflow=True),
    param_space={"train.lr": tune.loguniform(1e-3, 0.1)},
    tune_config=tune.TuneConfig(
        metric="val_last",
        mode="max",
        num_samples=6,
        search_alg=OptunaSearch(seed=0),
        # Accuracy falls as tasks are added, so trials are compared at the same task.
        scheduler=ASHAScheduler(time_attr="task", max_t=5, grace_period=2, reduction_factor=2),
        reuse_actors=True,
    ),
)
finished = [each for each in tuner.fit() if each.metrics["task"] == 5]
best = max(finished, key=lambda each: each.metrics["val_last"])
print(best.config, grlora.load(best.metrics["output"]).class_names)
