# From the root of the clone: PYTHONPATH=. vla-eval run --no-docker -c examples/vla_eval/tabletop.yaml
server:
  url: ws://127.0.0.1:8001
  timeout: 300  # seconds. One step in each chunk waits for the model, and for the other shards' turns
output_dir: runs/vla-eval
benchmarks:
  - benchmark: examples.vla_eval.tabletop:TabletopBenchmark
    episodes_per_task: 20
    params: {seed: 0}
