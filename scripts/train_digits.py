"""Train a flow-matching model under FSDP2, with an average of its weights.

    torchrun --standalone --nproc-per-node 2 scripts/train_digits.py --out runs/digits

Run it again with the same --out, on any number of ranks, and it goes on where it was. On SIGTERM or
SIGUSR1 it saves and stops. --out may be a URL, such as s3://bucket/digits.
"""

import argparse
import logging

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

import world
from digits import Batch, Digits, Flow, losses
from fsdp_ema import EMA, checkpoint, schedules
from fsdp_ema.posthoc import PostHocEMA


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", required=True, help="the run's folder or URL")
    parser.add_argument("--steps", type=int, default=3200, help="the length of the whole run")
    parser.add_argument("--stop-at", type=int, help="save and stop at this step")
    parser.add_argument("--batch", type=int, default=96, help="images in a step, over all ranks")
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--sigma-rel", type=float, default=0.1, help="the average's length")
    parser.add_argument("--every", type=int, default=100, help="steps between checkpoints")
    parser.add_argument("--posthoc", action="store_true", help="keep snapshots for a sweep")
    return parser.parse_args()


def local_loss(model: Flow, batch: Batch, mesh: DeviceMesh) -> torch.Tensor:
    """Return this rank's term of the loss.

    The mean of the ranks' terms is the batch's mean loss, even if the rows do not divide evenly.
    """
    local_batch = Batch(*(world.my_rows(tensor, mesh) for tensor in batch))
    return losses(model, local_batch).sum() * mesh.size() / len(batch.images)


@torch.no_grad()
def evaluate(model: Flow, data: Digits, mesh: DeviceMesh) -> float:
    """Return the held-out loss of the weights that the model holds now. All ranks must call it."""
    total = local_loss(model, data.held_out, mesh)
    dist.all_reduce(total)
    return total.item() / mesh.size()


def main() -> None:
    """Train up to `--steps`, from the newest checkpoint if there is one, and export the average."""
    # Catch SIGTERM and SIGUSR1 first of all, so that an early signal does not kill the process.
    stop_signal = checkpoint.StopSignal()
    args = parse_arguments()
    mesh = world.start()
    data = Digits()

    torch.manual_seed(0)
    model = Flow()
    for block in model.blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=False)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, foreach=True)

    # Make the average from the sharded model: each rank averages its own shards. With `Power`, the
    # average's width is the share `sigma_rel` of the run so far.
    ema = EMA(model, schedules.Power(sigma_rel=args.sigma_rel))
    # From now on, every `optimizer.step()` also updates the average.
    ema.attach(optimizer)

    # Everything that a checkpoint holds. The average goes in as it is, and so does plain data.
    state = {
        "model": checkpoint.ModelState(model),
        "optimizer": checkpoint.OptimizerState(model, optimizer),
        "ema": ema,
        "curves": [],  # for each evaluation: [step, live loss, averaged loss, number of ranks]
    }
    if args.posthoc:
        # Keep two more averages and write snapshots of them. From those, sweep_digits.py makes
        # averages of other lengths after the run.
        posthoc = PostHocEMA(model, f"{args.out}/snapshots", snapshot_every=args.every)
        posthoc.attach(optimizer)
        state["posthoc"] = posthoc

    # Load the newest checkpoint into `state`, whatever number of ranks saved it, and get its step:
    # 0 if there is none. With "reset", an average that it lacks starts from the loaded weights.
    done = checkpoint.resume(state, args.out, missing_ema="reset")
    if done:
        world.say(f"Resumed from {args.out}/step-{done} on {mesh.size()} ranks")

    last_step = args.steps
    if args.stop_at:
        last_step = min(args.steps, args.stop_at)
    steps = range(done + 1, last_step + 1)
    bar = tqdm(steps, initial=done, total=args.steps, disable=mesh.get_rank() > 0)
    for step in bar:
        local_loss(model, data.batch(step, args.batch), mesh).backward()
        optimizer.step()  # this updates the average too
        optimizer.zero_grad()

        should_evaluate = step % args.every == 0 or step == last_step
        is_best = False
        if should_evaluate:
            world.say(f"Evaluating step {step}")
            live_loss = evaluate(model, data, mesh)
            # Inside this block the model holds the average. Then the live weights come back.
            with ema.apply_to_model():
                averaged_loss = evaluate(model, data, mesh)
            # How far the average is from the live weights, relative to their norm. All ranks must
            # call `health()`.
            distance = ema.health()["ema/distance"]
            bar.set_postfix(live=live_loss, averaged=averaged_loss, distance=distance)
            is_best = all(averaged_loss < earlier for _, _, earlier, _ in state["curves"])
            state["curves"].append([step, live_loss, averaged_loss, mesh.size()])

        # All ranks get the same answer, so they all save and stop at the same step.
        should_stop = stop_signal.requested()
        if should_evaluate or should_stop:
            # Keep the last two checkpoints, and also the one whose average was the best.
            checkpoint.save(state, args.out, step=step, keep=2, tag="best" if is_best else None)
        if should_stop:
            break

    # The average counts the optimizer's steps, also across resumes.
    if ema.step < args.steps:
        world.say(f"Stopped at step {ema.step}. Run it again to go on.")
    else:
        # All ranks call `export`, and rank 0 writes whole tensors, which open without fsdp_ema.
        path = ema.export(f"{args.out}/ema.safetensors")
        world.say(f"Exported {path}")
    dist.destroy_process_group()


if __name__ == "__main__":
    # At INFO, the package logs a line for each save, load and export.
    logging.getLogger("fsdp_ema").setLevel(logging.INFO)
    with logging_redirect_tqdm():
        main()
