# gardu deploy examples/web-service/endpoint.yaml
name: web
command: python -m uvicorn app:app --port $PORT
requirements: [fastapi, uvicorn, websockets]
health_path: /health
min_replicas: 0
