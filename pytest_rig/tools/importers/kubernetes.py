"""Kubernetes pods, alone or as a workload's template, with the objects that they name."""

from __future__ import annotations

import dataclasses
import json
import re
import shlex
from collections.abc import Iterator, Sequence

from pytest_rig.tools.importers import containers
from pytest_rig.tools.importers.source import Source
from pytest_rig.tools.importers.statement import Container, Service, Statement
from pytest_rig.tools.importers.tree import Tree, documents
from pytest_rig.tools.importers.words import live, variable_for

_SCALED = ("Deployment", "StatefulSet", "ReplicaSet")
_MOST = 1000
_POWERS = "KMGT"


def statements(sources: Sequence[Source]) -> Iterator[Statement]:
    objects = [item for source in sources for tree in documents(source) for item in tree.tables("items") or [tree]]
    if len(objects) > _MOST:
        raise objects[0].source.refuse(0, f"has more than {_MOST} Kubernetes objects")
    for tree in objects:
        tree.source.is_used = True
        if tree.get("kind") == "Kustomization":
            raise tree.refuse("kind", "is Kustomization; import what `kubectl kustomize` prints")
    pods = [_Pod(tree, objects) for tree in objects]
    names = [name for pod in pods for name in (*pod.names, *pod.services)]
    for pod in pods:
        for name in pod.names:
            for container in pod.spec.tables("containers"):
                yield from pod.statements(container, name, names)


def _name(tree: Tree) -> str:
    return tree.table("metadata").text("name")


def _amount(limits: Tree, key: str) -> list[str]:
    """In the units of `docker run`."""
    if key not in limits:
        return []
    if not (found := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)(?:(m)|([kKMGT])(i?))?", limits.text(key))):
        raise limits.refuse(key, "is no quantity that can be read; write it like 16Gi or 500m")
    scale = (1024 if found[4] else 1000) ** (_POWERS.index(found[3].upper()) + 1) if found[3] else 1
    amount = float(found[1]) * scale / (1000 if found[2] else 1)
    return [f"{amount:g}" if key == "cpu" else f"{amount // 2**20:.0f}m"]


class _Pod:
    def __init__(self, tree: Tree, objects: list[Tree]) -> None:
        self.tree, self.objects, self.kind = tree, objects, tree.text("kind")
        workload = tree.table("spec", "jobTemplate") or tree
        template = tree if self.kind == "Pod" else workload.table("spec", "template")
        self.spec, labels = template.table("spec"), template.table("metadata", "labels")
        self.services = {
            _name(other): other.table("spec")
            for other in objects
            if other.get("kind") == "Service"
            and (selector := other.table("spec", "selector"))
            and all(labels.get(key) == value for key, value in selector.items())
        }
        self.replicas = tree.table("spec").text("replicas") or "1"
        if not re.fullmatch(r"[0-9]{1,2}", self.replicas):
            raise tree.table("spec").refuse("replicas", "is no number under 100")
        numbered = [f"{_name(tree)}-{number}" for number in range(int(self.replicas) or 1)]
        self.names = [] if not self.spec else numbered if self.kind == "StatefulSet" else [_name(tree)]

    def _object(self, kind: str, name: str) -> Tree:
        found = (other for other in self.objects if other.get("kind") == kind and _name(other) == name)
        return next(found, Tree(self.tree.source))

    def statements(self, own: Tree, name: str, neighbours: list[str]) -> Iterator[Statement]:
        place = own.place("args" if "args" in own else "command")
        place = dataclasses.replace(place, title=_name(self.tree), service=self._service())
        env = self._environment(own, place)
        limits = own.table("resources", "limits")
        options = {
            "--entrypoint": [json.dumps([_filled(word, env) for word in own.texts("command")])],
            "--env": [f"{variable}={value}" for variable, value in env.items()],
            "--workdir": own.texts("workingDir"),
            "--volume": [self._mount(mount) for mount in own.tables("volumeMounts")],
            "--publish": self._published(own),
            "--memory": _amount(limits, "memory"),
            "--cpus": _amount(limits, "cpu"),
            "--gpus": [limits.text(key) for key in limits if "gpu" in key and "=" not in key and limits[key] != "0"],
            "--device": [key for key in limits if "/gpu=" in key],  # podman's way
            "--runtime": [runtime for runtime in self.spec.texts("runtimeClassName") if runtime == "nvidia"],
            "--cap-add": own.table("securityContext", "capabilities").texts("add"),
            "--privileged": [""] * (own.table("securityContext").get("privileged") == "true"),
        }
        network = "host" if self.spec.get("hostNetwork") == "true" else f"pod:{name}"
        container = Container(own.text("image"), network=network, names=[name, *self.services], neighbours=neighbours)
        for statement in containers.inside(place, container, options, [_filled(w, env) for w in own.texts("args")]):
            place.note("the pod's containers are run on this machine, without Kubernetes; give another as `host`")
            yield statement

    def _service(self) -> Service | None:
        if self.kind not in _SCALED or self.replicas == "0":
            return None
        spaces = self.tree.table("metadata").texts("namespace")
        scale = shlex.join(["kubectl", "scale", *(f"--namespace={space}" for space in spaces)])
        name = f"{self.kind.lower()}/{_name(self.tree)}"
        return Service(f"{scale} --replicas=0", f"{scale} --replicas={self.replicas}", name)

    def _environment(self, own: Tree, place: Statement) -> dict[str, str]:
        """A Secret's values are never read."""
        env = {}
        for entry in own.tables("envFrom"):
            kind, key = ("Secret", "secretRef") if "secretRef" in entry else ("ConfigMap", "configMapRef")
            name = entry.table(key).text("name")
            found = self._object(kind, name)
            if not found and kind == "ConfigMap" and entry.table(key).get("optional") != "true":
                place.doubt = f"the Kubernetes ConfigMap {name} is in none of the files; give its file too"
            elif not found:
                place.note(f"the {kind} {name} is in none of the files; add to `env` what it holds")
            for variable in (*found.table("data"), *found.table("stringData")):
                value = live(variable_for("", variable)) if kind == "Secret" else found.table("data").text(variable)
                env[entry.text("prefix") + variable] = value
        for entry in own.tables("env"):
            name, origin = entry.text("name"), entry.table("valueFrom", "configMapKeyRef")
            data = self._object("ConfigMap", origin.text("name")).table("data")
            if origin.text("key") in data:
                env[name] = data.text(origin.text("key"))
            else:
                value = entry.source.reread(entry.line, _filled(entry.text("value"), env))
                env[name] = live(variable_for("", name)) if "valueFrom" in entry else value
        return env

    def _mount(self, mount: Tree) -> str:
        """A volume that is no folder of the node is left to the user, as a named volume is."""
        if "subPathExpr" in mount:
            raise mount.refuse("subPathExpr", "is not followed; write it as `subPath`")
        volume = next((each for each in self.spec.tables("volumes") if each.get("name") == mount.get("name")), mount)
        claim = volume.table("persistentVolumeClaim").text("claimName")
        bound = self._object("PersistentVolumeClaim", claim).table("spec").text("volumeName")
        places = [volume, self._object("PersistentVolume", bound).table("spec")]
        paths = (each.table(kind).text("path") for each in places for kind in ("hostPath", "local"))
        path = next(filter(None, paths), claim or mount.text("name"))
        return "/".join([path.rstrip("/"), *mount.texts("subPath")]) + f":{mount.text('mountPath')}"

    def _published(self, own: Tree) -> list[str]:
        numbers = {port.text("name"): port.text("containerPort") for port in own.tables("ports")}
        published = [":".join(map(port.text, ("hostIP", "hostPort", "containerPort"))) for port in own.tables("ports")]
        for port in (port for service in self.services.values() for port in service.tables("ports")):
            target = port.text("targetPort") or port.text("port")
            published.insert(0, f"{port.text('nodePort')}:{numbers.get(target, target)}")
        return published


def _filled(text: str, env: dict[str, str]) -> str:
    """Kubernetes leaves a $(NAME) that it does not know as it is."""
    return re.sub(r"\$\$|\$\(([\w.-]+)\)", lambda found: env.get(found[1], found[0]) if found[1] else "$", text)
