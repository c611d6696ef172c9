"""The live network: coarse-to-fine matching in closed form, weighted by small convolutions.

It estimates two fields. `flow` leads from the target image into the frame, and comes from matching the frame to the
intensity estimate. `velocity` is the further flow per frame period to the neighbor, and comes from matching frame to
frame. Both start from the initial motion. Each stage proposes a local and a whole-row update of both, and its
convolutions weight them. A last, thin set of convolutions blends the two warped frames and the intensity estimate.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unjello.model.layers import make_near_zero_head
from unjello.model.live.config import MIXER_CHANNELS, MIXER_DILATIONS, MIXER_INPUT_CHANNELS, LiveConfig, StageConfig
from unjello.model.live.features import (
    build_pyramid,
    compute_cell_features,
    compute_trust_planes,
    get_auxiliary_features,
    match_images,
)
from unjello.model.live.stage import Motion, Stage
from unjello.model.live.steadiness import smooth_flows
from unjello.model.live.trunk import Trunk
from unjello.model.losses import compute_flow_loss, compute_log_mse_loss
from unjello.model.network import Batch, Network, Prediction
from unjello.ops.cpu.compositing import DETAIL_CHANNELS
from unjello.ops.cpu.match import Match
from unjello.ops.torch import matching as m
from unjello.ops.torch.compositing import CompositeFields, composite_image
from unjello.ops.torch.inputs import NetworkInputs
from unjello.ops.torch.rows import RowTimes


class LiveNet(Network):
    architecture = "live"
    config: LiveConfig

    def __init__(self, config: LiveConfig) -> None:
        super().__init__(config)
        self.stage_configs = [StageConfig(*stage) for stage in config.stages]
        pairs = pairwise([self.stage_configs[0], *self.stage_configs])
        self.stages = nn.ModuleList(Stage(stage, previous if n else None) for n, (previous, stage) in enumerate(pairs))
        projection = nn.Conv2d(MIXER_INPUT_CHANNELS, MIXER_CHANNELS, 4, 2, 1)
        self.mixer = Trunk(projection, self.stage_configs[-1].channels, 2, MIXER_DILATIONS, has_row_context=False)
        self.detail_head = make_near_zero_head(MIXER_CHANNELS, DETAIL_CHANNELS)

    def forward(self, planes: Tensor, initial_motion: Tensor, timing: Tensor) -> CompositeFields:
        return self.estimate_fields(planes, initial_motion, timing)[0]

    def predict(self, inputs: NetworkInputs) -> Prediction:
        fields = self(inputs.planes, inputs.initial_motion, inputs.timing)
        return Prediction(composite_image(inputs, fields), torch.cat(fields[:2], 1))

    def loss(self, batch: Batch, progress: Tensor | float) -> Tensor:
        inputs = batch.inputs
        fields, motions = self.estimate_fields(inputs.planes, inputs.initial_motion, inputs.timing)
        loss = compute_log_mse_loss(composite_image(inputs, fields), batch.ground_truth)
        flow_weight = (1 - 0.6 * progress) / len(motions)  # true flow teaches fastest; in the end the image counts
        for local, camera in motions:
            rows = RowTimes(inputs.timing, local.shape[2])
            for motion, weight, power in ((local, 1, 0.5), (camera, 0.2, 0.25)):
                loss = loss + flow_weight * weight * compute_flow_loss(
                    torch.cat(rows.compute_flows(motion), 1), batch, power
                )
        return loss

    def estimate_fields(
        self, planes: Tensor, initial_motion: Tensor, timing: Tensor
    ) -> tuple[CompositeFields, list[Motion]]:
        """Also return every stage's motion, for training. `CpuLiveNet` takes the same steps on the CPU."""
        pyramid, trust_planes = build_pyramid(planes), compute_trust_planes(planes)
        cell_features, cell_px = (
            compute_cell_features(trust_planes, initial_motion, timing),
            self.stage_configs[0].cell_px,
        )
        local = get_auxiliary_features(cell_features, cell_px).initial_motion
        motion, hidden, motions = Motion(local, torch.zeros_like(local)), None, []
        for stage, config in zip(self.stages, self.stage_configs, strict=True):
            # Each stage learns to correct whatever it is given, so no gradient needs to pass through the warps.
            motion = Motion(*(m.upsample_bilinear(field.detach(), cell_px // config.cell_px) for field in motion))
            match, cell_px = (
                match_images(pyramid[config.pixel_px], motion.local, timing, config.pixel_px),
                config.cell_px,
            )
            motion, hidden, gain_logit = stage(
                match, get_auxiliary_features(cell_features, cell_px), timing, motion, hidden
            )
            motions.append(motion)
        fields = self.predict_fields(match, trust_planes, timing, motion, hidden, gain_logit)
        if self.config.steadiness:
            with m.disable_autocast(planes):
                flows = smooth_flows(torch, fields.flow, fields.neighbor_flow, self.config.steadiness)
            fields = CompositeFields(*flows, fields.mix, fields.detail)
        return fields, motions

    def predict_fields(
        self,
        match: Match,
        trust_planes: Tensor,
        timing: Tensor,
        motion: Motion,
        hidden: Tensor | None,
        gain_logit: Tensor,
    ) -> CompositeFields:
        (residuals, frame), (difference, coverage) = match.images.split([2, 1], 1), trust_planes.split(1, 1)
        features = [torch.tanh(residuals * 6) * 2, difference * 6, frame * 3, 2 - coverage * 2]
        mixer_hidden, output = self.mixer(torch.cat(features, 1), hidden)
        logits, learned_residual, sharpening = output.split([12, 2, 2], 1)
        # Scaling the deviation from the camera's motion restores the edges that interpolation blurs.
        local, deviation = m.upsample_bilinear(motion.local), m.upsample_bilinear(motion.local - motion.camera)
        (flow, velocity), (flow_deviation, velocity_deviation) = local.split(2, 1), deviation.split(2, 1)
        flow_sharpening, velocity_sharpening = torch.tanh(sharpening).split(1, 1)
        flow = (flow + flow_deviation * flow_sharpening + learned_residual) * 0.5
        neighbor_flow = flow + (velocity + velocity_deviation * velocity_sharpening) * (
            RowTimes(timing, flow.shape[2]).gap * 0.5
        )

        rows, (neighbor_logit, estimate_logit, offset) = (
            RowTimes(timing, frame.shape[2]),
            F.pixel_shuffle(logits, 2).split(1, 1),
        )
        neighbor_weight = torch.sigmoid(neighbor_logit * 3 - (rows.time * rows.inverse_gap * 4 + 2.5))
        gain_weight = F.interpolate(torch.sigmoid(gain_logit * 3), scale_factor=float(self.stage_configs[-1].cell_px))
        weights = torch.cat([1 - neighbor_weight, neighbor_weight], 1) * (1 + (match.gains - 1) * 1.6 * gain_weight)
        mix = torch.cat([weights, torch.sigmoid(estimate_logit * 3 - 2.5) * coverage, offset * 0.03], 1)
        return CompositeFields(flow, neighbor_flow, mix, F.softsign(self.detail_head(mixer_hidden).float()) * 2)
