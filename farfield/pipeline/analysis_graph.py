"""The second half of the graph: everything that is computed from embeddings."""

from collections.abc import Mapping
from dataclasses import dataclass

from farfield._utils.hashing import digest_json
from farfield._utils.names import PLAIN, TRAIN, VAL, beta_name
from farfield.detectors.registry import DEFAULT_RIVALS
from farfield.errors import InputError
from farfield.features.datasets.naming import imagenet_synsets
from farfield.pipeline.embedding_graph import measure_sensitivity
from farfield.pipeline.graph import Embedded, Graph, Logits
from farfield.pipeline.jobs import Job
from farfield.pipeline.survey import Survey
from farfield.study.schema import DetectorEntry

_SCORED = ("val", "calibration", "ood")


@dataclass(frozen=True)
class Analysis:
    """Adds one model's jobs to the graph."""

    graph: Graph
    survey: Survey
    model: str
    sets: Mapping[str, Embedded]

    def add_all(self, logits: Logits | None) -> None:
        study, val = self.survey.study, self.sets[VAL]
        plain_moments, plain_fit = self._fit(0.0, PLAIN if study.whiten_first else beta_name(0), None)
        whitening = plain_fit if study.whiten_first else None
        fitted = {
            beta_name(beta): self._fit(beta, beta_name(beta), whitening)
            if beta or whitening
            else (plain_moments, plain_fit)
            for beta in study.betas
        }
        fits = {part: fit for part, (_, fit) in fitted.items()}
        scores = {
            name: {
                part: self.graph.add(
                    "score",
                    self.model,
                    name,
                    part,
                    parents={"fit": fit, "rows": item.job},
                    reads={"whitening": whitening},
                )
                for part, fit in fits.items()
            }
            for name, item in self._with_role(*_SCORED).items()
        }
        self._measure(None, scores)

        head = self._head(logits)
        for rival in study.rivals:
            if rival.is_plugin or rival.detector == "knn" or head:
                self._measure(rival.name, self._rival(rival, head))
        for name, item in self._with_role("val", "shifted").items():
            if item.labels.names and len(self.sets[TRAIN].labels.names) > 1:
                parents = {
                    "rows": item.job,
                    "head": head,
                    "fit": plain_fit if name == VAL or not head else None,
                }
                labels = {"labels": item.labels.digest, "own_classes_only": item.role == "shifted"}
                reads = {"index": item.index, "train_index": self.sets[TRAIN].index}
                family = name.partition("/")[0]  # a hundred corruptions need not be a hundred tasks
                self.graph.add(
                    "accuracy",
                    self.model,
                    name,
                    settings=labels,
                    parents=parents,
                    reads=reads,
                    batch=(self.model, family),
                )
        if study.sensitivity and head and val.job.step == "embed" and val.labels.names:
            measure_sensitivity(self.graph, val, head)
        self._describe(plain_moments, *fitted[beta_name(0)], whitening)
        self.graph.add(
            "id_only", self.model, parents={f"id {part}": job for part, job in scores[VAL].items()}
        )
        self._probe()

    def _with_role(self, *roles: str) -> dict[str, Embedded]:
        return {name: item for name, item in self.sets.items() if item.role in roles}

    def _on_train(
        self, step: str, part: str | None, settings: Mapping[str, object], **more: Job | None
    ) -> Job:
        """A job that reads the train rows and their labels."""
        train = self.sets[TRAIN]
        return self.graph.add(
            step,
            self.model,
            TRAIN,
            part,
            settings={**settings, "labels": train.labels.digest},
            parents={"rows": train.job, **more},
            reads={"index": train.index},
            batch=(self.model, part if step == "rival_fit" else part == PLAIN),
        )

    def _fit(self, beta: float, part: str, whitening: Job | None) -> tuple[Job, Job]:
        moments = self._on_train("moments", part, {"beta": beta}, whitening=whitening)
        settings = {"beta": beta, "shrinkage": self.survey.study.shrinkage, "cut": self.survey.study.cut}
        return moments, self._on_train("fit", part, settings, moments=moments, whitening=whitening)

    def _measure(self, detector: str | None, scores: Mapping[str, Mapping[str, Job]]) -> None:
        """The metrics of one rival, or of all the Mahalanobis variants and betas."""
        apart = detector not in (None, *DEFAULT_RIVALS) and detector  # so that its failure stays its own
        for name in self._with_role("ood"):
            sides = {"id": scores[VAL], "ood": scores[name]}
            parents = {f"{side} {part}": job for side, jobs in sides.items() for part, job in jobs.items()}
            self.graph.add(
                "metrics", self.model, name, detector, parents=parents, batch=(self.model, name, apart)
            )
            self.graph.add(
                "bootstrap", self.model, name, detector, parents=parents, batch=(self.model, apart)
            )

    def _head(self, logits: Logits | None) -> Job | None:
        """The head masked to the train classes, if they map onto it, or else a linear probe if one is
        wanted."""
        study, names = self.survey.study, self.sets[TRAIN].labels.names
        if len(names) < 2:
            return None
        if logits:
            classes = self.survey.head_classes.get(self.model) or logits.classes
            declared = study.label_space or (study.train and study.train.label_space)
            if (
                declared
                and logits.count == len(imagenet_synsets())
                and self.model not in self.survey.head_classes
            ):
                classes = logits.classes if logits.resolve and logits.classes else imagenet_synsets()
            if classes and len(classes) != logits.count:
                raise InputError(
                    f"The model {self.model} has {logits.count} logits, but {len(classes)} `head_classes`."
                )
            column = {name: index for index, name in enumerate(classes or ())}
            if all(name in column for name in names):
                columns = [column[name] for name in names]
                settings = {"network": logits.network, "columns": digest_json([names, columns])}
                context = {"classes": names, "columns": columns}
                return self.graph.add(
                    "head", self.model, settings=settings, reads={"resolve": logits.resolve}, context=context
                )
        if not study.linear_probe:
            return None
        train = self.sets[TRAIN]
        settings = {"labels": train.labels.digest}
        return self.graph.add(
            "head", self.model, settings=settings, parents={"rows": train.job}, reads={"index": train.index}
        )

    def _rival(self, rival: DetectorEntry, head: Job | None) -> dict[str, dict[str, Job]]:
        train, head = self.sets[TRAIN], None if rival.is_plugin or rival.detector == "knn" else head
        settings = {"detector": rival.detector, "arguments": rival.arguments}
        parents: dict[str, Job | None] = {"head": head}
        if rival.is_plugin:  # its state cannot be stored without a pickle, so it is fitted where it scores
            source = [rival.detector.partition(":")[2], self.survey.plugins[rival.name]]
            settings |= {"detector": source, "labels": train.labels.digest}
        elif rival.detector not in DEFAULT_RIVALS:
            parents["fit"] = self._on_train("rival_fit", rival.name, settings, head=head)
        if rival.detector not in DEFAULT_RIVALS:
            parents["train"] = train.job
        return {
            name: {
                "rival": self.graph.add(
                    "rival_score",
                    self.model,
                    name,
                    rival.name,
                    settings=settings,
                    parents={**parents, "rows": item.job},
                    reads={"index": train.index},
                    context={"detector": rival.detector, "folder": self.survey.study.folder},
                    batch=(self.model, rival.detector not in DEFAULT_RIVALS and rival.name),
                )
            }
            for name, item in self._with_role(*_SCORED).items()
        }

    def _describe(self, plain_moments: Job, moments: Job, fit: Job, whitening: Job | None) -> None:
        for name, item in self._with_role("train", "val", "ood").items():
            labelled = item.role != "ood"
            self.graph.add(
                "geometry",
                self.model,
                name,
                settings={"labels": item.labels.digest if labelled else None},
                parents={"rows": item.job, "moments": plain_moments if name == TRAIN else None},
                reads={"index": item.index if labelled else None},
            )
        if not self._with_role("ood"):
            return
        directions = {
            name: self.graph.add(
                "directions",
                self.model,
                name,
                parents={"rows": item.job, "fit": fit},
                reads={"moments": moments, "whitening": whitening},
            )
            for name, item in self._with_role("val", "ood").items()
        }
        for name in self._with_role("ood"):
            self.graph.add(
                "ablation",
                self.model,
                name,
                parents={"id": directions[VAL], "ood": directions[name]},
                batch=(self.model,),
            )

    def _probe(self) -> None:
        for probe in self.survey.study.probes:
            members = {
                n: item
                for n, item in self._with_role("probe_train", "probe_test").items()
                if self.survey.images[n].about["family"] == probe
            }
            if train := members.pop(f"{probe}/{TRAIN}", None):
                settings = {"labels": train.labels.digest}
                head = self.graph.add(
                    "head",
                    self.model,
                    f"{probe}/{TRAIN}",
                    settings=settings,
                    parents={"rows": train.job},
                    reads={"index": train.index},
                )
                for name, item in members.items():
                    self.graph.add(
                        "probe",
                        self.model,
                        name,
                        settings={"labels": item.labels.digest},
                        parents={"rows": item.job, "head": head},
                        reads={"index": item.index},
                        batch=(self.model, probe),
                    )
