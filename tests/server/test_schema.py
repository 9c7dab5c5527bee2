"""Requests generated from the OpenAPI document meet no server error, and get responses that it describes."""


def test_schemathesis_finds_no_fault(api, site):
    api.start("shop", {"item": "pen"}, thread_id="probe")
    before = len(api.call("GET", "/threads", limit=500)["threads"])
    # Requests name a real workflow, and most a real thread, or they would end at 404. None waits or follows.
    (site.folder / "schemathesis.toml").write_text(
        """
        [dictionaries.threads]
        values = ["probe"]
        [parameters]
        "query.wait" = 0
        "path.thread_id" = { dictionary = "threads", probability = 0.7 }
        "body.workflow" = "echo"
        """
    )
    process, log = site.python(
        *("-c", "from schemathesis.cli import schemathesis; schemathesis()", "run", f"{api.url}api/openapi.json"),
        f"--header=Authorization: Bearer {api.token}",
        "--checks=not_a_server_error,response_schema_conformance",
        "--exclude-path-regex=events|agui|ag-ui",
        "--exclude-method=DELETE",
        *("--phases=examples,fuzzing", "--seed=1", "--max-examples=40", "--generation-database=none", "--no-color"),
        NO_PROXY="127.0.0.1",
    )
    report = process.stdout.read()
    assert process.wait() == 0, report + log.read_text()
    assert "generated" in report
    assert len(api.call("GET", "/threads", limit=500)["threads"]) > before, report
