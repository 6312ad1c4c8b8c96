"""The versions that a job ran with, from its node's report to its page."""

from gardu.protocol.agent import Software


def test_a_job_keeps_its_first_pins_and_shows_its_latest_versions(world, customer, browser):
    job_id = customer.start()
    assert customer.client.software(job_id).packages == {}
    node = world.nodes[0]
    process = node.process_of(job_id)
    for version in "12":
        process.report.pinned_packages = installed = {"salam": version}
        inherited = {"salam": "0", "torch": "2.9"}
        process.report.software = Software(
            python="3.12.1", inherited=inherited, installed=installed
        )
        node.sync()
    process.report.software = None
    node.sync()
    assert process.assignment.pinned_packages == {"salam": "1"}
    software = customer.client.software(job_id)
    assert (software.packages, software.installed) == ({"salam": "2", "torch": "2.9"}, ["salam"])
    page = browser.get(f"/jobs/{job_id}").text
    assert ("3.12.1" in page, page.count("salam==2")) == (True, 2)
