# serve run deploy/ray-serve.yaml
http_options:
  host: 127.0.0.1  # 0.0.0.0 to take outside traffic. Then set MDHA_API_KEY on every node.
  port: 8000

applications:
  - name: mdha
    import_path: mdha.runtime.ray_serve:application
    args:
      bundles: [/models/demo]  # Every node must have them at these paths.
      threads: 1
    deployments:
      - name: mdha
        num_replicas: 2
        ray_actor_options:
          num_cpus: 1  # As many as `threads`. Add `num_gpus: 1` for a GPU back end.
