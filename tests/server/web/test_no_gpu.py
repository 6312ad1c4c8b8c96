from tests.support.recovery import on_sqlite


@on_sqlite
def test_a_job_with_no_gpu_is_estimated_submitted_and_worked_out(world, customer, browser):
    fields = {"gpus_per_node": "0", "cpus": "2"}
    assert "gardu admin cpu-price" in browser.send("/new-job", "job", fields).text
    world.price_cpus()
    estimate = browser.send("/new-job", "job", fields | {"_preview": "1"}).text
    assert "2 vCPU" in estimate
    assert "Rp7.920 an hour" in estimate
    browser.send("/new-job", "job", fields)
    [job] = customer.client.jobs()
    world.settle()
    world.run_for(10, 5)
    world.finish(job.id)
    assert "10 seconds × Rp7.920 ÷ 3600" in browser.get(f"/jobs/{job.id}").text
    assert "No GPU" in browser.get("/jobs").text
    assert "Rp7.920 an hour" in browser.get(f"/new-job?again={job.id}").text
