"""The way into a running job: shells, ports, notebooks and replicas' engines."""

PUBLIC_MODULES = (
    "links",
    "routes",
    "sites.cookies",
    "sites.crossing",
    "sites.front",
    "sites.notebooks",
    "sites.passes",
    "sites.proxy",
    "visit",
)
