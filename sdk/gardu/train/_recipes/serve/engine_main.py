"""The engine's main module. Each process that the engine spawns imports it first."""

import os

from gardu.train._recipes.needs import hide_packages, large_imports

hide_packages()

if __name__ == "__main__":
    from gardu.protocol.agent import OPTIONS_VARIABLE
    from gardu.spec.recipes.serve import Serve
    from gardu.train._recipes.serve.plan import ServingPlan

    with large_imports():
        from gardu.train._recipes.serve.generation import serve

    serve(Serve.model_validate_json(os.environ[OPTIONS_VARIABLE]), ServingPlan.saved())
