"""The minimal CRDs: they take what aios-ray writes, refuse a misspelling, and agree with KubeRay's own."""

import copy

import pytest
import yaml

from tests.submit.conftest import REMOTE_JOB, cli, remote_job
from tests.support import ROOT, shared
from tests.support.kubernetes import crds
from tests.support.kubernetes.control_plane import CHART, documents, render

GROUP = "minimal.test"
"""In a group of their own, the minimal CRDs are served even where ray.io has KubeRay's."""


@pytest.fixture(scope="module")
def validate(plane):
    """Return a function that has the API server validate an object strictly, and gives its response."""
    namespace = plane.namespace().name
    for kind in crds.KINDS:
        plane.define(kind, crds.SCHEMAS[kind], f"{GROUP}/v1")

    def validate(item):
        body = {**item, "apiVersion": f"{GROUP}/v1", "metadata": {"name": "trial"}}
        path = f"/apis/{GROUP}/v1/namespaces/{namespace}/{item['kind'].lower()}s"
        return plane.admin.post(path, json=body, params={"fieldValidation": "Strict", "dryRun": "All"})

    return validate


def fields(schema, path=()):
    """Yield the path and the schema of each field. In a path, 0 stands for the items of an array."""
    children = {0: schema["items"]} if "items" in schema else schema.get("properties", {})
    for name, child in children.items():
        yield (*path, name), child
        yield from fields(child, (*path, name))


def test_they_accept_all_that_the_chart_kustomize_and_submit_write(validate, team, tmp_path):
    items = [item for file in (ROOT / "k8s").rglob("*.yaml") for item in documents(file.read_text())]
    for example in (CHART / "examples").glob("*.yaml"):
        items += render({"job": {**REMOTE_JOB, "cluster": {"dedicated": True}}}, "--values", example).values()
    for setting in ("cluster.dedicated=true", "cluster.queue=h100"):
        items += documents(cli("submit", remote_job(tmp_path), setting, "--dry-run").stdout)
    ray_items = [item for item in items if item["kind"] in crds.KINDS]
    assert {item["kind"] for item in ray_items} == set(crds.KINDS)
    assert [response.text for response in map(validate, ray_items) if response.is_error] == []


def test_they_refuse_each_field_when_it_is_misspelt_or_has_another_type(validate):
    values = {"storage": {"uri": "s3://bucket"}, "job": {**REMOTE_JOB, "cluster": {"dedicated": True}}}
    objects, refused = render(values), set()
    for kind in crds.KINDS:
        for (*parents, name), _ in fields(crds.SCHEMAS[kind]):
            parent = item = copy.deepcopy(objects[kind])
            try:
                for step in parents:
                    parent = parent[step]
                value = parent[name]
            except KeyError:
                continue
            parent[name] = 0.5
            assert validate(item).status_code == 422, (*parents, name)
            if isinstance(parent, dict):
                del parent[name]
                parent[f"{name}x"] = value
                response = validate(item)
                assert response.status_code == 400 and f"{name}x" in response.text, (*parents, name)
                refused.add(name)
    assert refused >= {"entrypoint", "backoffLimit", "mode", "serviceType", "idleTimeoutSeconds"}


@pytest.mark.parametrize("kind", crds.KINDS)
def test_each_field_is_in_kuberays_crd_with_the_same_type_and_default(kind):
    definition = yaml.load(shared(crds.kuberay_file(kind)).read_text(), yaml.CSafeLoader)
    (version,) = (version for version in definition["spec"]["versions"] if version["name"] == "v1")
    assert "status" in version["subresources"]
    theirs = dict(fields(version["schema"]["openAPIV3Schema"]))
    for path, ours in fields(crds.SCHEMAS[kind]):
        for key in ours.keys() & {"type", "default", "additionalProperties"}:
            assert theirs[path].get(key) == ours[key], path
