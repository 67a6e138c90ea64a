"""What the cluster's autoscaler can add. It does not publish its node groups, but it judges each request."""

from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from aios_ray.executors.ray_internals import autoscaler_status, has_autoscaler_v2


def is_managed() -> bool:
    """Tell whether KubeRay or Ray's cluster launcher made the nodes, so that a lost one is replaced."""
    return any(node.ray_node_type_name for node in autoscaler_status().cluster_resource_state.node_states)


def can_grow() -> bool:
    """Tell whether nodes can be added. Only version 2 of the autoscaler says so; others count as fixed."""
    return is_managed() and has_autoscaler_v2()


class PlacementRequest:
    """A pending placement group, as the autoscaler sees it."""

    def __init__(self, group: PlacementGroup, resource: str) -> None:
        self._id, self._resource = group.id.hex(), resource
        self._visible_since: int | None = None

    def can_be_met(self) -> bool | None:
        """Return the autoscaler's verdict: None until it has one, and while other jobs are in the way."""
        status = autoscaler_status()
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

    def _is_ours(self, gang: Any) -> bool:
        return self._id in gang.details
