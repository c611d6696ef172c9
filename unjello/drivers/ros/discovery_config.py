"""Translates ROS 2's discovery environment variables into a Cyclone DDS configuration."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from xml.sax.saxutils import quoteattr

from unjello.core.errors import UnjelloError

_RANGES = "LOCALHOST", "SUBNET", "OFF", "SYSTEM_DEFAULT"
_MAX_DOMAIN_ID = 232
_MAX_PARTICIPANT_INDEX = 32  # unicast discovery tries this many ports per peer, as rmw_cyclonedds does
_LOOPBACK = "127.0.0.1"
# The loopback interface has no MTU to respect, and an image in fewer datagrams is faster and is lost less often.
_LOOPBACK_ONLY = (
    f'<Interfaces><NetworkInterface address="{_LOOPBACK}" multicast="false"/></Interfaces>'
    "<DontRoute>true</DontRoute><MaxMessageSize>65500B</MaxMessageSize><FragmentSize>62000B</FragmentSize>"
)
_BUFFERS = '<Internal><SocketReceiveBufferSize max="16MiB"/></Internal>'  # as much of it as the kernel allows
# ROS matches endpoints by type name. Cyclone would also compare XTypes descriptions, and it rejects those of Fast DDS.
_COMPATIBILITY = "<Compatibility><IgnoreTypeInformation>1.1,1.15,1.16</IgnoreTypeInformation></Compatibility>"


@dataclass(frozen=True)
class DiscoveryConfig:
    domain_id: int = 0
    range: str = "LOCALHOST"
    static_peers: tuple[str, ...] = ()
    user_config: str = ""  # CYCLONEDDS_URI, which is applied last

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> DiscoveryConfig:
        """ROS's setup scripts always set a range. Without them, nothing leaves the machine."""
        domain_text = environment.get("ROS_DOMAIN_ID", "").strip() or "0"
        if not (domain_text.isdecimal() and int(domain_text) <= _MAX_DOMAIN_ID):
            raise UnjelloError(f"ROS_DOMAIN_ID must be an integer from 0 to {_MAX_DOMAIN_ID}; got {domain_text!r}.")
        localhost_only = environment.get("ROS_LOCALHOST_ONLY")  # Humble's only setting, which takes precedence
        range_name = environment.get("ROS_AUTOMATIC_DISCOVERY_RANGE", "").strip().upper()
        range_name = range_name or ("SUBNET" if localhost_only == "0" else "LOCALHOST")
        if range_name not in _RANGES:
            raise UnjelloError(
                f"ROS_AUTOMATIC_DISCOVERY_RANGE must be one of {', '.join(_RANGES)}; got {range_name!r}."
            )
        peers = tuple(filter(None, map(str.strip, environment.get("ROS_STATIC_PEERS", "").split(";"))))
        if localhost_only == "1":
            range_name, peers = "LOCALHOST", ()
        return cls(int(domain_text), range_name, peers, environment.get("CYCLONEDDS_URI", ""))

    def describe(self) -> str:
        return f"ROS_DOMAIN_ID={self.domain_id}, ROS_AUTOMATIC_DISCOVERY_RANGE={self.range}"

    def to_cyclone_config(self) -> str:
        general = "" if self.range in ("SUBNET", "SYSTEM_DEFAULT") else "<AllowMulticast>false</AllowMulticast>"
        if self.range == "OFF" or (self.range == "LOCALHOST" and not self.static_peers):
            general += _LOOPBACK_ONLY
        discovery = ""
        if self.range == "OFF":
            discovery = f"<ParticipantIndex>none</ParticipantIndex><Tag>ros_discovery_off_{os.getpid()}</Tag>"
        elif self.range != "SYSTEM_DEFAULT":
            addresses = [_LOOPBACK] * (self.range == "LOCALHOST") + list(self.static_peers)
            peers = "".join(f"<Peer address={quoteattr(address)}/>" for address in addresses)
            discovery = (
                "<ParticipantIndex>auto</ParticipantIndex>"
                f"<MaxAutoParticipantIndex>{_MAX_PARTICIPANT_INDEX}</MaxAutoParticipantIndex><Peers>{peers}</Peers>"
            )
        domain = f"<General>{general}</General><Discovery>{discovery}</Discovery>{_BUFFERS}{_COMPATIBILITY}"
        return f"<CycloneDDS><Domain>{domain}</Domain></CycloneDDS>,{self.user_config}"
