"""The `ray` command as it must be for several nodes on one machine's loopback, beside other tests' clusters."""

import os
import socket
import sys
import types

import psutil
from ray._private import ray_constants
from ray.scripts import scripts, symmetric_run


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


if sys.argv[1] == "stop":  # it would end every Ray of the machine. A test ends its own processes.
    sys.exit()
if sys.argv[1] == "start":
    sys.argv += ["--node-ip-address=127.0.0.1", "--object-store-memory=100000000", "--include-log-monitor=false"]
    sys.argv += ["--min-worker-port=0", "--max-worker-port=0", f"--dashboard-agent-listen-port={free_port()}"]
    if "--head" in sys.argv:
        sys.argv += ["--include-dashboard=false", "--no-monitor", f"--ray-client-server-port={free_port()}"]
    else:  # the setting that keeps Ray on loopback also makes it refuse to join
        scripts.ray_constants = types.SimpleNamespace(**vars(ray_constants) | {"ENABLE_RAY_CLUSTER": True})
symmetric_run.check_ray_already_started = lambda: False
symmetric_run.is_localhost = lambda address: False
if "STAND_IN_WORKER_NODE" in os.environ:
    psutil.net_if_addrs = dict
scripts.main()
