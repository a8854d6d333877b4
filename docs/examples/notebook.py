"""A run and a study from Python. Each cell can be pasted into a notebook."""

# %% One run.
import numpy as np

import grlora

SHORT = {"data.classes": 4, "data.tasks": 2, "train.epochs": 1}
result = grlora.train(preset="quick", set=SHORT | {"lora.rank": 5}, output="runs/one")
print(result["metrics"]["last"], result["accuracy_matrix"])

# %% A study, given as a study file's content. Running the cell again trains nothing.
study = grlora.run_study({"set": SHORT, "space": {"lora.rank": [1, 10]}}, output="runs/mine")
print(study.results[["row", "lora.rank", "val_last", "test_last"]])

# %% Any row's model, also in a later process.
study = grlora.open_study("runs/mine")
best = study.results.loc[study.results["val_last"].idxmax(), "row"]
print(study.model(best).predict(np.zeros((8, 8), np.uint8)))
