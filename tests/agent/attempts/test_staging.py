from gardu_agent.attempts.staging import normalise_names


def test_names_from_a_mac_are_those_that_people_type(tmp_path):
    apart = "e\u0301"
    for name in (
        f"donn{apart}es/{apart}.txt",
        f"caf{apart}.py",
        "._a.jpg",
        "__MACOSX/a",
        ".DS_Store",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    normalise_names(tmp_path, f"python caf{apart}.py")
    found = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")}
    assert found == {"données", "données/é.txt", f"caf{apart}.py"}
