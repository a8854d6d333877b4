"""The last evaluation's answer for each test image, as a Parquet file."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from grlora.data.stream import Task
from grlora.loop.evaluate import Answers

FORMAT = 1


def predictions_file(answers: Answers, stream: Sequence[Task]) -> bytes:
    samples = [part for task in stream for part in task.test.store.parts]
    # Permuted tasks share their classes, so there a prediction's task is its image's.
    distinct = [task for task in stream if task.first or not task.index]
    names = pa.array([name for task in distinct for name in task.class_names])
    task_of_class = np.repeat(np.arange(len(distinct)), [len(task.class_names) for task in distinct])
    columns = {
        "image": np.concatenate([part.digests for part in samples]),
        "source": [part.locate(row) for part in samples for row in part.rows],
        "task": answers.tasks + 1,
        "label": names.take(answers.labels),
        "predicted": names.take(answers.predicted),
        "predicted_task": (task_of_class[answers.predicted] if len(distinct) > 1 else answers.tasks) + 1,
        "module": answers.modules + 1,
        "confidence": answers.confidences,
        "correct": answers.is_correct,
    }
    content = pa.BufferOutputStream()
    pq.write_table(pa.table(columns, metadata={"format": str(FORMAT)}), content, compression="zstd")
    return bytes(content.getvalue())
