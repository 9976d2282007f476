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


def arguments() -> argparse.Namespace:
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


def mean_loss(model: Flow, batch: Batch, mesh: DeviceMesh) -> torch.Tensor:
    """This rank's term. Its mean over the ranks is the batch's mean, however the rows divide."""
    mine = Batch(*(world.my_rows(part, mesh) for part in batch))
    return losses(model, mine).sum() * mesh.size() / len(batch.images)


@torch.no_grad()
def evaluate(model: Flow, data: Digits, mesh: DeviceMesh) -> float:
    total = mean_loss(model, data.held_out, mesh)
    dist.all_reduce(total)
    return total.item() / mesh.size()


def main() -> None:
    stop = checkpoint.StopSignal()  # first, so that an early signal does not kill the process
    args, mesh, data = arguments(), world.start(), Digits()
    torch.manual_seed(0)
    model = Flow()
    for block in model.blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=False)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, foreach=True)

    ema = EMA(model, schedules.Power(sigma_rel=args.sigma_rel))
    ema.attach(optimizer)
    state = {
        "model": checkpoint.ModelState(model),
        "optimizer": checkpoint.OptimizerState(model, optimizer),
        "ema": ema,
        "curves": [],
    }
    if args.posthoc:
        state["posthoc"] = PostHocEMA(model, f"{args.out}/snapshots", snapshot_every=args.every)
        state["posthoc"].attach(optimizer)
    if done := checkpoint.resume(state, args.out, missing_ema="reset"):
        world.say(f"Resumed from {args.out}/step-{done} on {mesh.size()} ranks")

    end = min(args.steps, args.stop_at or args.steps)
    bar = tqdm(
        range(done + 1, end + 1), initial=done, total=args.steps, disable=mesh.get_rank() > 0
    )
    for step in bar:
        mean_loss(model, data.batch(step, args.batch), mesh).backward()
        optimizer.step()
        optimizer.zero_grad()
        evaluates, is_best = step % args.every == 0 or step == end, False
        if evaluates:
            world.say(f"Evaluating step {step}")
            live = evaluate(model, data, mesh)
            with ema.apply_to_model():
                averaged = evaluate(model, data, mesh)
            bar.set_postfix(live=live, averaged=averaged, distance=ema.health()["ema/distance"])
            is_best = all(averaged < earlier for _, _, earlier, _ in state["curves"])
            state["curves"].append([step, live, averaged, mesh.size()])
        stopping = stop.requested()
        if evaluates or stopping:
            checkpoint.save(state, args.out, step=step, keep=2, tag="best" if is_best else None)
        if stopping:
            break

    if ema.step < args.steps:
        world.say(f"Stopped at step {ema.step}. Run it again to go on.")
    else:
        world.say(f"Exported {ema.export(f'{args.out}/ema.safetensors')}")
    dist.destroy_process_group()


if __name__ == "__main__":
    logging.getLogger("fsdp_ema").setLevel(logging.INFO)
    with logging_redirect_tqdm():
        main()
