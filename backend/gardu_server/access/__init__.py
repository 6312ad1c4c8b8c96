"""The way into a running job: shells, ports, notebooks and replicas' engines."""

PUBLIC_MODULES = ("links", "routes")
