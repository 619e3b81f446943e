#!/usr/bin/env bash
# A study on several nodes of a Slurm cluster. The arguments are those of the launch:
#
#     sbatch examples/slurm.sh --space iso_flop --scale paper --out "$SCRATCH/runs"
#
# Submit it with the project's environment active, and with --out on a file system that all nodes share.
# The same command continues a study that was stopped.
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
set -euo pipefail

export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head_ip=$(getent ahostsv4 "${nodes[0]}" | awk 'NR == 1 {print $1}')
port=$((20000 + SLURM_JOB_ID % 10000)) # another job may share the node
address="$head_ip:$port"

# Left to itself, Ray would count all of a node's cores and cards, and not those that were granted.
start_ray() {
  srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" "${@:2}" &
}

await_nodes() {
  python - "$address" "$1" <<'PYTHON'
import sys, time, ray

ray.init(sys.argv[1], logging_level="ERROR")
deadline = time.monotonic() + 300
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    if time.monotonic() > deadline:
        sys.exit("Not every node has joined Ray within five minutes.")
    time.sleep(1)
PYTHON
}

start_ray "${nodes[0]}" --head --node-ip-address="$head_ip" --port="$port" --include-dashboard=false
for _ in $(seq 120); do
  ray health-check --address "$address" 2>/dev/null && break
  sleep 2
done
for node in "${nodes[@]:1}"; do
  start_ray "$node" --address="$address"
done
await_nodes "${#nodes[@]}"

# The launch takes the shell's place, so Slurm's warning reaches it. It then checkpoints and ends, and Slurm ends Ray.
exec python -m study.launch --address "$address" "$@"
