"""Advice on the step and on the machine."""

from collections.abc import Iterator

from fastpipe.diagnosis.advise.data_findings import loader_name
from fastpipe.diagnosis.advise.encoder_findings import encoder_findings
from fastpipe.diagnosis.advise.finding import NON_BLOCKING_MOVE, WORTHWHILE, Finding
from fastpipe.diagnosis.advise.verdict import MOST_OVERHEAD_PER_OPERATION, Part, gain_from_step
from fastpipe.diagnosis.measure.measurements import UPLOAD, Measurements
from fastpipe.support.wording import duration, times

_FUSABLE = ("Adam", "AdamW", "SGD", "Adagrad")
_MOST_SYNCHRONISATIONS_LISTED = 5
_NOTABLE_LAUNCH_SHARE = 0.2
_SMALL_BATCH = 8
_SYNCHRONISATION_REMEDIES = {
    UPLOAD: "tensor = tensor.to(device, non_blocking=True)  # or make it once, on the device",
    "mask indexing": "total = torch.where(mask, x, 0).sum()  # where mask has x's shape",
    "bool()": "value = torch.where(condition, a, b)  # in place of an if",
    "torch.amp": "torch.optim.AdamW(..., fused=True)  # or bfloat16, which needs no GradScaler",
    "torch.distributions": "torch.distributions.Distribution.set_default_validate_args(False)",
}


def step_findings(measured: Measurements, parts: dict[str, Part]) -> Iterator[Finding]:
    launch = parts.get("launch")
    yield from _debugging(measured, launch)
    yield from _placement(measured)
    yield from _larger_batch(measured)
    yield from encoder_findings(measured)
    if launch:
        yield from _operations(measured, launch)
        yield from _optimizer(measured, launch)
    yield from _synchronisations(measured, launch)
    if (compute := parts.get("compute")) and compute.share >= 0.5:
        yield from _arithmetic(measured, compute)


def _debugging(measured: Measurements, launch: Part | None) -> Iterator[Finding]:
    if measured.setup.flags.get("anomaly_detection"):
        # It costs time between operations, so at best all but the arithmetic is saved.
        busy = (measured.trace.busy if measured.trace else None) or 0.0
        yield Finding(
            "anomaly-detection",
            "Anomaly detection is on",
            "It records a traceback for every operation and checks every gradient.",
            "torch.autograd.set_detect_anomaly(False)",
            gain_from_step(measured, measured.step.seconds - busy) if busy else None,
        )
    blocking = measured.setup.environment.get("CUDA_LAUNCH_BLOCKING")
    if blocking not in (None, "", "0") and measured.device.startswith("cuda"):
        yield Finding(
            "launch-blocking",
            "CUDA_LAUNCH_BLOCKING is set",
            "Python waits for the GPU to finish each operation before it starts the next.",
            "unset CUDA_LAUNCH_BLOCKING",
            launch.gain if launch else None,
        )


def _placement(measured: Measurements) -> Iterator[Finding]:
    accelerator = measured.setup.machine.get("accelerator")
    model_devices = str(measured.setup.model.get("devices")).split(", ")
    if accelerator and (measured.on_cpu or "cpu" in model_devices):
        what = "The step runs" if measured.on_cpu else "Part of the model is"
        yield Finding(
            "model-on-cpu",
            f"{what} on the CPU, though this machine has {accelerator}",
            "Move the model before making its optimiser, and each batch in the step. A very "
            "small model may be no faster there.",
            f'model.to("{accelerator}")',
        )
    if measured.batch_refused_on_device:
        yield Finding(
            "batch-on-cpu",
            "The step uses part of its batch on the CPU",
            f"It failed on a batch moved to {measured.device}, so the copy was not timed. Work "
            "on a large tensor is faster after the move, so make that first.",
            NON_BLOCKING_MOVE,
        )
    if measured.crowded:
        yield Finding(
            "shared-cpu",
            "Other processes leave the step too few cores",
            "Its threads wait for their turn, and for each other.",
            "torch.set_num_threads(1)"
            if measured.on_cpu and measured.setup.flags.get("threads") != 1
            else "top  # then stop what is not needed",
        )
    if measured.other_gpu_processes:
        yield Finding(
            "shared-gpu",
            f"Other processes on this GPU: {measured.other_gpu_processes}",
            "Processes take turns on a GPU, so every timing here may include their work.",
            "nvidia-smi  # then stop them, or choose a free GPU with CUDA_VISIBLE_DEVICES",
        )


def _larger_batch(measured: Measurements) -> Iterator[Finding]:
    step, size = measured.step, measured.batch_size
    if not size:
        return
    if not measured.larger_batches:
        if size <= _SMALL_BATCH and not measured.larger_batch_failed:
            yield Finding(
                "small-batch",
                f"A batch has only {size} sample{'s' * (size > 1)}",
                "Part of a step costs the same for any batch, and a GPU needs many samples to be "
                "busy. Larger batches were not timed here, so try one if it fits in memory. The "
                "learning rate may need to change with it.",
                f"{loader_name(measured)}(..., batch_size={4 * size})",
            )
        return
    best = min(measured.larger_batches, key=lambda larger: larger.timing.seconds / larger.factor)
    saved = step.seconds - best.timing.seconds / best.factor
    gain = gain_from_step(measured, saved)
    if gain >= WORTHWHILE and saved > step.noise + best.timing.noise / best.factor:
        rates = ", ".join(
            f"{times(step.seconds * larger.factor / larger.timing.seconds)} at "
            f"{size * larger.factor}"
            for larger in measured.larger_batches
        )
        yield Finding(
            "larger-batch",
            f"Batches larger than {size} train on more samples a second",
            f"For each sample, the step's speed was {rates}. The learning rate may need to "
            "change with the batch size.",
            f"{loader_name(measured)}(..., batch_size={size * best.factor})",
            gain,
        )


def _operations(measured: Measurements, launch: Part) -> Iterator[Finding]:
    trace = measured.trace
    if not trace or launch.share < _NOTABLE_LAUNCH_SHARE or launch.gain < WORTHWHILE:
        return
    remedy = "Compiling merges operations."
    change = "model = torch.compile(model)"
    if trace.compiled:
        remedy = 'Part of it is compiled: use mode="reduce-overhead", and look for graph breaks.'
        change = "TORCH_LOGS=graph_breaks,recompiles,perf_hints python train.py"
    elif not measured.on_cpu:
        if launch.seconds > trace.operations * MOST_OVERHEAD_PER_OPERATION:
            yield Finding(
                "host-work",
                f"The GPU is idle for {duration(launch.seconds)} a step",
                f"Starting {trace.operations:,.0f} operations does not take so long. The time "
                "goes to Python, numpy, files or operations on the CPU.",
                "py-spy record -- python train.py",
                launch.gain,
            )
            return
        remedy = "Compiled like this, they are all started at once. A faster GPU will not help."
        change = 'model = torch.compile(model, mode="reduce-overhead")'
    yield Finding(
        "many-operations",
        f"The step is made of {trace.operations:,.0f} small operations",
        f"Starting them takes {duration(launch.seconds)} a step, whatever their size. {remedy} "
        "Replace Python loops over samples or time steps with batched operations.",
        change,
        launch.gain,
    )


def _optimizer(measured: Measurements, launch: Part) -> Iterator[Finding]:
    trace = measured.trace
    if not trace or trace.optimizer not in _FUSABLE or trace.optimizer_fused:
        return
    if trace.optimizer == "Adagrad" and not measured.on_cpu:  # older PyTorch cannot fuse it there
        return
    share = trace.optimizer_seconds / trace.seconds
    saved = share * measured.step.seconds
    # On a GPU these are the host's seconds, which count only while the device idles.
    gain = gain_from_step(measured, saved if measured.on_cpu else min(saved, launch.seconds))
    if gain >= WORTHWHILE:
        yield Finding(
            "unfused-optimizer",
            f"{trace.optimizer} is not fused: it updates the weights in many small operations",
            f"Its {trace.optimizer_operations:,.0f} operations take {share:.0%} of Python's time "
            "in the step. A fused optimiser makes the same update in a few.",
            f"torch.optim.{trace.optimizer}(..., fused=True)",
            gain,
        )


def _synchronisations(measured: Measurements, launch: Part | None) -> Iterator[Finding]:
    if measured.on_cpu:
        effect, gain = "It costs little on a CPU. On a GPU, Python would wait there.", None
    else:
        effect = "Python waits there for the GPU to finish, and then the GPU waits for Python."
        gain = launch.gain if launch else None
    calls = sorted(measured.synchronisations, key=lambda call: -call.per_step)
    for call in calls[:_MOST_SYNCHRONISATIONS_LISTED]:
        yield Finding(
            "synchronisation",
            f"A line that waits for the GPU: {call.call} at {call.file}:{call.line}",
            f"Calls per step: {call.per_step:.3g}{f', in `{call.source}`' if call.source else ''}. "
            + effect,
            _remedy(call.call),
            gain,
        )


def _remedy(call: str) -> str:
    _, _, library = call.partition(" inside ")
    otherwise = "total += value.detach()  # and read it every 100 steps"
    if library:
        otherwise = f"# if {library!r} only logs or measures here, call it once in 100 steps"
    return _SYNCHRONISATION_REMEDIES.get(library or call, otherwise)


def _arithmetic(measured: Measurements, compute: Part) -> Iterator[Finding]:
    if not measured.device.startswith("cuda"):
        return
    detail = (
        "If the step runs in float32, recent GPUs multiply 16-bit matrices several times as "
        "fast. torch.compile also merges small operations."
    )
    change = 'with torch.autocast("cuda", dtype=torch.bfloat16):\n    ...  # the forward pass'
    if dtype := measured.setup.flags.get("autocast"):
        detail = f"The step uses {dtype} already. Compiling merges small operations."
        change = "model = torch.compile(model)  # or a smaller model, or a faster GPU"
    yield Finding(
        "busy-device",
        "The GPU is busy, so only less arithmetic helps",
        detail,
        change,
        compute.gain,
    )
