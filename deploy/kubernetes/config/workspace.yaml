load_from:
  - grpc_server: {host: marin-code, port: 4000, location_name: marin_assets.definitions}
