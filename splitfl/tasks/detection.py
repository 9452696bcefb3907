"""`detection`: the classes and the boxes of the objects in an image."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from splitfl.core.tensors import BOXES, SCORES, Tensors
from splitfl.data.labelled import PLACES
from splitfl.data.vision import images
from splitfl.data.vision.boxes import are_visible
from splitfl.data.vision.coco import Objects
from splitfl.models.auto import AutoModel
from splitfl.tasks import labelled
from splitfl.tasks.metrics import Metrics

# A prediction lists the objects that have at least this probability, as transformers' pipeline does.
THRESHOLD = 0.5


class Detections(Metrics):
    def __init__(self, dataset: Objects) -> None:
        self._dataset = dataset
        super().__init__()

    def clear(self) -> None:
        self._found: list[tuple[int, Tensors]] = []

    def observe(self, outputs: Tensors, targets: Tensors) -> None:
        self._found += self._objects(outputs, targets)

    def figures(self) -> dict[str, float]:
        """COCO's mAP: over the classes, and over overlaps from 0.5 to 0.95."""
        from faster_coco_eval import COCO, COCOeval_faster

        classes, truth, found = self._dataset.classes, list[dict[str, Any]](), list[dict[str, Any]]()
        for place, objects in self._found:
            example = self._dataset.examples_of["data.eval"][place]
            height, width = images.size_of(example.content.path)
            boxes = example.content.boxes
            stated = zip(self._dataset.numbers(example), boxes, are_visible(boxes, (width, height)), strict=True)
            truth += [_record(place, number, _sized(box), iscrowd=0) for number, box, is_shown in stated if is_shown]
            crowds = [(name, box) for name, box in example.content.crowds if name in classes.names]
            truth += [_record(place, classes.names.index(name), _sized(box), iscrowd=1) for name, box in crowds]
            rows = zip(objects["classes"], objects["boxes"], objects["scores"], strict=True)
            found += [
                _record(place, int(number), _sized(box), score=float(score), iscrowd=0) for number, box, score in rows
            ]
        if not truth:
            return {}
        frame = {
            "images": [{"id": place} for place, _ in self._found],
            "categories": [{"id": n} for n in range(len(classes.names))],
        }
        sets = (
            COCO(frame | {"annotations": [one | {"id": n} for n, one in enumerate(side, 1)]}) for side in (truth, found)
        )
        evaluation = COCOeval_faster(*sets, "bbox", print_function=lambda *_: None)
        evaluation.run()
        return {"map": float(evaluation.stats[0])}

    def predictions(self, outputs: Tensors, targets: Tensors) -> dict[str, list[str]]:
        def listed(objects: Tensors) -> str:
            rows = sorted(
                zip(objects["scores"].tolist(), objects["classes"], objects["boxes"].tolist(), strict=True),
                reverse=True,
            )
            return json.dumps(
                [
                    {
                        "label": self._dataset.classes.names[number],
                        "score": round(score, 6),
                        "box": [round(x, 2) for x in box],
                    }
                    for score, number, box in rows
                    if score > THRESHOLD
                ],
                ensure_ascii=False,
            )

        return {"prediction": [listed(objects) for _, objects in self._objects(outputs, targets)]}

    def _objects(self, outputs: Tensors, targets: Tensors) -> Iterator[tuple[int, Tensors]]:
        places = targets[PLACES].tolist()
        sizes = [images.size_of(self._dataset.examples_of["data.eval"][place].content.path) for place in places]
        logits, boxes = (np.nan_to_num(outputs[name]) for name in (SCORES, BOXES))
        return zip(places, self._dataset.detected(logits, boxes, sizes), strict=True)


def _sized(corners: np.ndarray) -> list[float]:
    return [*corners[:2].tolist(), *(corners[2:] - corners[:2]).tolist()]


def _record(image: int, number: int, box: Any, **more: Any) -> dict[str, Any]:
    return {"image_id": image, "category_id": number, "bbox": list(box), "area": box[2] * box[3]} | more


MODEL = AutoModel(
    "detection", "AutoModelForObjectDetection", ("ForObjectDetection",), libraries=("faster_coco_eval", "scipy")
)
TASK = labelled.task(MODEL, Objects, Detections, unattacked_inputs="a detector's images")
