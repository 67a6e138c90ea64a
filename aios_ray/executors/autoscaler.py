"""What the cluster's autoscaler can add. It does not publish its node groups, but it judges each request."""

import ray
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated.autoscaler_pb2 import (  # type: ignore[attr-defined]
    GangResourceRequest,
    GetClusterStatusReply,
)
from ray.util.placement_group import PlacementGroup

_STATUS_SECONDS = 30


def is_managed() -> bool:
    """Whether KubeRay or Ray's cluster launcher made the nodes, so that a lost one is replaced."""
    return any(node.ray_node_type_name for node in _status().cluster_resource_state.node_states)


def can_grow() -> bool:
    """Only version 2 of the autoscaler says what it can add. Any other cluster counts as fixed."""
    return is_managed() and is_autoscaler_v2()


class PlacementRequest:
    """A pending placement group, as the autoscaler sees it."""

    def __init__(self, group: PlacementGroup, resource: str) -> None:
        self._id, self._resource = group.id.hex(), resource
        self._visible_since: int | None = None

    def can_be_met(self) -> bool | None:
        """None until the autoscaler has looked, and while other jobs are in the way of a final answer."""
        status = _status()
        cluster, verdict = status.cluster_resource_state, status.autoscaling_state
        pending = cluster.pending_gang_resource_requests
        if self._visible_since is None and any(map(self._is_ours, pending)):
            self._visible_since = cluster.cluster_resource_state_version
        if (
            self._visible_since is None
            or verdict.last_seen_cluster_resource_state_version < self._visible_since
        ):
            return None
        if not any(map(self._is_ours, verdict.infeasible_gang_resource_requests)):
            return True
        # It also calls a request infeasible when the nodes that could hold it are merely busy.
        wanted_by_others = any(
            self._resource in request.resources_bundle
            for gang in pending
            if not self._is_ours(gang)
            for request in gang.requests
        )
        in_use = ray.available_resources().get(self._resource, 0) < ray.cluster_resources().get(
            self._resource, 0
        )
        return None if wanted_by_others or in_use else False

    def _is_ours(self, gang: GangResourceRequest) -> bool:
        return self._id in gang.details


def _status() -> GetClusterStatusReply:
    client = GcsClient(ray.get_runtime_context().gcs_address)
    return GetClusterStatusReply.FromString(client.get_cluster_status(timeout_s=_STATUS_SECONDS))
