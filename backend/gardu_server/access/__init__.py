"""JupyterLab as a job, which only its owner can reach."""
