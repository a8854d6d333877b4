"""LoRA whose updates pass through a projector before they reach the shared weight."""

from grlora.adapters import Lora
from grlora.config import Section, setting
from grlora.data.stream import Task
from grlora.methods.vit.projecting import ProjectingMethod
from grlora.projectors import Projector
from grlora.projectors.base import Energy, epsilons
from grlora.projectors.relaxation import Search


class ProjectorChoice(Section):
    prefix = "projector"

    kind: str = setting("drs", "`drs`, `gpm`, `irgp`, or your own.")


class LoraDrs(ProjectingMethod):
    """LoRA-DRS (Liu and Chang, 2025) as the GR-LoRA paper's ablation has it: what the projector keeps out is lost."""

    projector_choice = ProjectorChoice

    def build_projector(self) -> Projector:
        projector: Projector = self.config.parts["projector.kind"](self.config)
        return projector

    def new_lora(self, task: Task) -> Lora:
        random, sharings = task.random(self.config.seed, "lora"), self.sharings(task)
        self.is_searching = any(sharing.relaxable for sharing in sharings.values())
        return Lora(self.config, self.backbone, self.weights, random, sharings, recycles=self.has_modules)

    def between_epochs(self, task: Task, epoch: int) -> bool:
        """IRGP's search, if the projector offers a frozen basis to relax."""
        if not self.is_searching:
            return False
        settings, sites = self.config.of(Search), self.lora.sites
        weights = self.weights | {site: self.weights[site].clone().requires_grad_() for site in sites}
        inputs, labels = task.train.sample(settings.search_images, task.random(self.config.seed, "search", epoch))
        for part, targets in zip(*(each.split(self.config.train.batch_size) for each in (inputs, labels)), strict=True):
            (self.loss_under(weights, part, targets) * len(part)).backward(inputs=[weights[site] for site in sites])
        shares, found = epsilons(self.config.of(Energy), self.backbone.layers, task.index), []
        for site, branches in sites.items():
            gradients = weights[site].grad
            assert gradients is not None
            gradients = gradients[:, self.backbone.targets[site]].to(self.maths_device)
            found += [
                relaxation.search(gradients[layer, target], settings.search_energy or shares[layer], settings.zeta)
                for layer, relaxations in enumerate(branches.relaxations)
                for target, relaxation in enumerate(relaxations)
            ]
        self.is_searching = any(found)
        return self.is_searching
