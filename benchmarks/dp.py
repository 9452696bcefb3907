"""DP-SGD on Banking77, beside Opacus with the same model, first weights and settings, each on one core."""

import csv
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks import running
from benchmarks.owners import SHARED

MODEL, DATA = "sentence-transformers/paraphrase-MiniLM-L3-v2", SHARED / "banking77"
EPSILON, DELTA, CLIP = 8.0, 1e-5, 1.0
BATCH, MICRO_BATCH, STEPS, LENGTH, RANK, RATE = 400, 50, 40, 24, 4, 0.01
JOB: dict[str, Any] = running.on("torch", threads=1) | {
    "model.pretrained": MODEL,
    "model.task": "text-classification",
    "model.backbones": 0,
    "model.options": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "lora.rank": RANK,
    "data.train": str(DATA / "train.csv"),
    "data.eval": str(DATA / "test.csv"),
    "data.labels": "category",
    "data.seq_length": LENGTH,
    "privacy.dp": {"epsilon": EPSILON, "delta": DELTA, "clip": CLIP},
    "train.steps": STEPS,
    "train.batch_size": BATCH,
    "train.micro_batches": BATCH // MICRO_BATCH,
    "train.eval_every": 0,
    "optimizer.lr": RATE,
    "optimizer.warmup_steps": 0,
    "optimizer.schedule": "polynomial",
    "optimizer.decay_steps": STEPS,
    "optimizer.weight_decay": 0,
    "optimizer.clip_norm": None,
}


def with_opacus(run: Path) -> tuple[float, float]:
    """The accuracy and the epsilon. The first weights of the adapters and of the head are those of that run."""
    import opacus
    import peft
    import torch
    import transformers
    from opacus.utils.batch_memory_manager import BatchMemoryManager
    from safetensors.torch import load_file

    torch.set_num_threads(1)
    classes = _classes()
    numbers, tokenizer = (
        {name: at for at, name in enumerate(classes)},
        transformers.AutoTokenizer.from_pretrained(MODEL),
    )

    def rows_of(name: str) -> list[tuple[str, int]]:
        with (DATA / name).open(newline="") as file:
            return [(row["text"], numbers[row["category"]]) for row in csv.DictReader(file)]

    def scores_of(model: Any, texts: list[str]) -> Any:
        return model(**tokenizer(texts, padding=True, truncation=True, max_length=LENGTH, return_tensors="pt")).logits

    first = {
        name: weight
        for file in run.glob("*/step-00000000/weights.safetensors")
        for name, weight in load_file(file).items()
    }
    model: Any = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=len(classes), **JOB["model.options"]
    )
    targets = sorted({name.partition(".lora_")[0] for name in first if ".lora_" in name})
    peft.inject_adapter_in_model(peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=targets), model)
    for name, weight in model.named_parameters():
        plain = name.replace(".default", "").replace(".base_layer", "")
        weight.requires_grad_(plain in first)
        weight.data = first.get(plain, weight.data)

    training = rows_of("train.csv")
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    rate, accountant = BATCH / len(training), opacus.accountants.PRVAccountant()
    noise = opacus.accountants.utils.get_noise_multiplier(
        target_epsilon=EPSILON, target_delta=DELTA, sample_rate=rate, steps=STEPS, accountant="prv"
    )
    model = opacus.GradSampleModule(model.train())
    optimizer = opacus.optimizers.DPOptimizer(
        torch.optim.Adam(weights, RATE, (0.9, 0.95)),
        noise_multiplier=noise,
        max_grad_norm=CLIP,
        expected_batch_size=BATCH,
    )
    optimizer.attach_step_hook(accountant.get_optimizer_hook_fn(rate))
    sampler = opacus.utils.uniform_sampler.UniformWithReplacementSampler(
        num_samples=len(training), sample_rate=rate, steps=STEPS
    )
    rows: Any = training
    loader = torch.utils.data.DataLoader(rows, batch_sampler=sampler)
    with BatchMemoryManager(data_loader=loader, max_physical_batch_size=MICRO_BATCH, optimizer=optimizer) as batches:
        for texts, labels in batches:
            optimizer.param_groups[0]["lr"] = RATE * (1 - _steps_of(accountant) / STEPS)
            torch.nn.functional.cross_entropy(scores_of(model, list(texts)), labels).backward()
            optimizer.step()
            optimizer.zero_grad()

    held_out = rows_of("test.csv")
    model.eval()
    with torch.no_grad():
        judged = torch.utils.data.DataLoader(held_out, MICRO_BATCH)  # type: ignore[arg-type, var-annotated]
        right = sum(int((scores_of(model, list(texts)).argmax(1) == labels).sum()) for texts, labels in judged)
    return right / len(held_out), accountant.get_epsilon(DELTA)


def _classes() -> list[str]:
    with (DATA / "train.csv").open(newline="") as file:
        return sorted({row["category"] for row in csv.DictReader(file)})


def _steps_of(accountant: Any) -> int:
    return sum(steps for _, _, steps in accountant.history)


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(_: Path | None) -> str:
    job = JOB | {"model.classes": _classes()}
    with running.scratch() as folder:
        run, began = folder / "run", _cpu_seconds()
        outcome = running.finish(running.start(run, job, command="simulate"), run)
        ours = outcome.evaluations[-1].accuracy or 0.0, outcome.steps[-1].epsilon or 0.0, _cpu_seconds() - began
        print(ours, file=sys.stderr)
        first = folder / "first"
        running.finish(running.start(first, job | {"train.steps": 0}, command="simulate"), first)
        began = _cpu_seconds()
        accuracy, epsilon = subprocess.check_output([sys.executable, "-m", __spec__.name, first], text=True).split()
        theirs = float(accuracy), float(epsilon), _cpu_seconds() - began
    rows = [
        [name, f"{accuracy:.1%}", f"{epsilon:.2f}", f"{seconds / theirs[2]:.2f}"]
        for name, (accuracy, epsilon, seconds) in (("splitfl", ours), ("Opacus", theirs))
    ]
    return running.table(("", "accuracy", "epsilon", "CPU time, as a share of Opacus's"), rows)


if __name__ == "__main__":
    print(*with_opacus(Path(sys.argv[1])))
