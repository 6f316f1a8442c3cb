"""Kubernetes pods, alone or as a workload's template, each container translated to the options of `docker run`.

ConfigMaps, Services and volumes are followed, and a Secret's values become variables.
"""

from __future__ import annotations

import dataclasses
import json
import re
import shlex
from collections.abc import Iterator, Sequence

from pytest_rig.tools.importers import containers
from pytest_rig.tools.importers.source import Source
from pytest_rig.tools.importers.statement import Container, Service, Statement
from pytest_rig.tools.importers.words import open_variable, variable_name
from pytest_rig.tools.importers.yaml_tables import Table, documents

_SCALABLE_KINDS = ("Deployment", "StatefulSet", "ReplicaSet")
_MAX_OBJECTS = 1000
_QUANTITY = re.compile(r"(?P<number>[0-9]{1,15}(?:\.[0-9]+)?)(?:(?P<milli>m)|(?P<prefix>[kKMGT])(?P<binary>i?))?")
_POWER_BY_PREFIX = {"K": 1, "M": 2, "G": 3, "T": 4}


def statements(sources: Sequence[Source]) -> Iterator[Statement]:
    """Yield the command of each container that may be llama.cpp's. Objects may refer to those of other files."""
    objects = []
    for source in sources:
        for document in documents(source):
            objects += document.tables("items") or [document]
    if len(objects) > _MAX_OBJECTS:
        raise objects[0].source.refuse(0, f"has more than {_MAX_OBJECTS} Kubernetes objects")
    for item in objects:
        item.source.is_included = True  # a file with only a ConfigMap or a Service is not useless
        if item.get("kind") == "Kustomization":
            raise item.refuse("kind", "is Kustomization; import what `kubectl kustomize` prints")

    workloads = [_Workload(item, objects) for item in objects]
    host_names = []
    for workload in workloads:
        host_names += [*workload.pod_names, *workload.services]
    for workload in workloads:
        yield from workload.statements(host_names)


def _name_of(item: Table) -> str:
    return item.table("metadata").text("name")


class _Workload:
    """One object as a source of pods. One that has no pod, such as a ConfigMap, yields nothing."""

    def __init__(self, item: Table, all_objects: list[Table]) -> None:
        self._item = item
        self._all_objects = all_objects
        self._kind = item.text("kind")
        job = item.table("spec", "jobTemplate") or item
        template = item if self._kind == "Pod" else job.table("spec", "template")
        self._pod_spec = template.table("spec")
        self.services = self._services_selecting(template.table("metadata", "labels"))
        """The spec of each Service that leads to these pods, by its name."""
        self._replicas = item.table("spec").text("replicas") or "1"
        if not re.fullmatch(r"[0-9]{1,2}", self._replicas):
            raise item.table("spec").refuse("replicas", "is no number under 100")

    @property
    def pod_names(self) -> list[str]:
        """The names of the pods. Only a StatefulSet's replicas can be told apart; other replicas count as one."""
        if not self._pod_spec:
            return []
        name = _name_of(self._item)
        if self._kind != "StatefulSet":
            return [name]
        return [f"{name}-{number}" for number in range(int(self._replicas) or 1)]

    def statements(self, host_names: list[str]) -> Iterator[Statement]:
        """Yield the commands of all containers of all pods. `host_names` are all the names in the cluster."""
        for pod_name in self.pod_names:
            for spec in self._pod_spec.tables("containers"):
                yield from self._container_statements(spec, pod_name, host_names)

    def _services_selecting(self, labels: Table) -> dict[str, Table]:
        services = {}
        for other in self._all_objects:
            if other.get("kind") != "Service":
                continue
            selector = other.table("spec", "selector")
            if selector and all(labels.get(key) == value for key, value in selector.items()):
                services[_name_of(other)] = other.table("spec")
        return services

    def _find(self, kind: str, name: str) -> Table:
        """Return the object of this kind and name, or an empty table."""
        for other in self._all_objects:
            if other.get("kind") == kind and _name_of(other) == name:
                return other
        return Table(self._item.source)

    def _container_statements(self, spec: Table, pod_name: str, host_names: list[str]) -> Iterator[Statement]:
        place = spec.place_of("args" if "args" in spec else "command")
        place = dataclasses.replace(place, title=_name_of(self._item), service=self._controls())
        env = self._environment(spec, place)
        entrypoint = [_fill_variables(word, env) for word in spec.texts("command")]
        limits = spec.table("resources", "limits")
        gpu_limits = [key for key in limits if "gpu" in key and "=" not in key and limits[key] != "0"]
        security = spec.table("securityContext")
        options = {
            "--entrypoint": [json.dumps(entrypoint)],
            "--env": [f"{name}={value}" for name, value in env.items()],
            "--workdir": spec.texts("workingDir"),
            "--volume": [self._volume(mount) for mount in spec.tables("volumeMounts")],
            "--publish": self._published_ports(spec),
            "--memory": [f"{_quantity(limits, 'memory') // 2**20:.0f}m"] if "memory" in limits else [],
            "--cpus": [f"{_quantity(limits, 'cpu'):g}"] if "cpu" in limits else [],
            "--gpus": [limits.text(key) for key in gpu_limits],
            "--device": [key for key in limits if "/gpu=" in key],  # podman's way to name a card
            "--runtime": ["nvidia"] if "nvidia" in self._pod_spec.texts("runtimeClassName") else [],
            "--cap-add": security.table("capabilities").texts("add"),
            "--privileged": [""] if security.get("privileged") == "true" else [],
        }
        container = Container(
            spec.text("image"),
            network="host" if self._pod_spec.get("hostNetwork") == "true" else f"pod:{pod_name}",
            names=[pod_name, *self.services],
            neighbours=host_names,
        )
        words = [_fill_variables(word, env) for word in spec.texts("args")]
        for statement in containers.statements_inside(place, container, options, words):
            place.note("the pod's containers are run on this machine, without Kubernetes; give another as `host`")
            yield statement

    def _controls(self) -> Service | None:
        """Return how the workload is stopped and started, or None if it cannot be scaled or does not run."""
        if self._kind not in _SCALABLE_KINDS or self._replicas == "0":
            return None
        words = ["kubectl", "scale"]
        for namespace in self._item.table("metadata").texts("namespace"):
            words.append(f"--namespace={namespace}")
        scale = shlex.join(words)
        name = f"{self._kind.lower()}/{_name_of(self._item)}"
        return Service(f"{scale} --replicas=0", f"{scale} --replicas={self._replicas}", name)

    def _environment(self, spec: Table, place: Statement) -> dict[str, str]:
        """Return a container's environment. A Secret's values are never read: they become open variables."""
        env = {}
        for entry in spec.tables("envFrom"):
            for name, value in self._variables_from(entry, place).items():
                env[entry.text("prefix") + name] = value
        for entry in spec.tables("env"):
            name = entry.text("name")
            reference = entry.table("valueFrom", "configMapKeyRef")
            data = self._find("ConfigMap", reference.text("name")).table("data")
            if reference.text("key") in data:
                env[name] = data.text(reference.text("key"))
            elif "valueFrom" in entry:
                env[name] = open_variable(variable_name("", name))
            else:
                env[name] = _fill_variables(entry.text("value"), env)
                entry.source.count_reread(entry.line, env[name])
        return env

    def _variables_from(self, entry: Table, place: Statement) -> dict[str, str]:
        """Return the variables of one item of `envFrom`. If it names a ConfigMap that is missing, doubt `place`."""
        is_secret = "secretRef" in entry
        kind = "Secret" if is_secret else "ConfigMap"
        reference = entry.table("secretRef" if is_secret else "configMapRef")
        name = reference.text("name")
        holder = self._find(kind, name)
        if not holder:
            if is_secret or reference.get("optional") == "true":
                place.note(f"the {kind} {name} is in none of the files; add to `env` what it holds")
            else:
                place.doubt = f"the Kubernetes ConfigMap {name} is in none of the files; give its file too"
        variables = [*holder.table("data"), *holder.table("stringData")]
        if is_secret:
            return {variable: open_variable(variable_name("", variable)) for variable in variables}
        return {variable: holder.table("data").text(variable) for variable in variables}

    def _volume(self, mount: Table) -> str:
        """Return an item of `volumeMounts` as SOURCE:TARGET."""
        if "subPathExpr" in mount:
            raise mount.refuse("subPathExpr", "is not followed; write it as `subPath`")
        source = "/".join([self._volume_source(mount).rstrip("/"), *mount.texts("subPath")])
        return f"{source}:{mount.text('mountPath')}"

    def _volume_source(self, mount: Table) -> str:
        """Return the node's folder behind a mount. If there is none, return a name, to be treated as a named volume."""
        volumes = [volume for volume in self._pod_spec.tables("volumes") if volume.get("name") == mount.get("name")]
        volume = volumes[0] if volumes else mount
        claim = volume.table("persistentVolumeClaim").text("claimName")
        bound_name = self._find("PersistentVolumeClaim", claim).table("spec").text("volumeName")
        for spec in (volume, self._find("PersistentVolume", bound_name).table("spec")):
            for kind in ("hostPath", "local"):
                if path := spec.table(kind).text("path"):
                    return path
        return claim or mount.text("name")

    def _published_ports(self, spec: Table) -> list[str]:
        """Return the values for `--publish`: the Services' node ports, then the container's own, which win."""
        number_by_name = {port.text("name"): port.text("containerPort") for port in spec.tables("ports")}
        published: list[str] = []
        for service in self.services.values():
            for port in service.tables("ports"):
                target = port.text("targetPort") or port.text("port")
                published.insert(0, f"{port.text('nodePort')}:{number_by_name.get(target, target)}")
        for port in spec.tables("ports"):
            published.append(f"{port.text('hostIP')}:{port.text('hostPort')}:{port.text('containerPort')}")
        return published


def _quantity(limits: Table, key: str) -> float:
    """Return a limit such as 16Gi or 500m as a plain number of bytes or cores."""
    quantity = _QUANTITY.fullmatch(limits.text(key))
    if not quantity:
        raise limits.refuse(key, "is no quantity that can be read; write it like 16Gi or 500m")
    amount = float(quantity["number"])
    if quantity["milli"]:
        amount /= 1000
    elif quantity["prefix"]:
        base = 1024 if quantity["binary"] else 1000
        amount *= base ** _POWER_BY_PREFIX[quantity["prefix"].upper()]
    return amount


def _fill_variables(text: str, env: dict[str, str]) -> str:
    """Return the text with each $(NAME) filled in. As in Kubernetes, an unknown one stays as it is, and $$ is a $."""

    def value_of(use: re.Match[str]) -> str:
        return "$" if use[0] == "$$" else env.get(use["name"], use[0])

    return re.sub(r"\$\$|\$\((?P<name>[\w.-]+)\)", value_of, text)
