"""vLLM's platform for this processor, with Unisono for its collectives."""

from typing import Any

from vllm.platforms import cpu_platform_plugin
from vllm.utils.import_utils import resolve_obj_by_qualname

_Platform: Any = resolve_obj_by_qualname(cpu_platform_plugin())


class UnisonoPlatform(_Platform):
    dist_backend = "unisono"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """Our compiled graphs differ from vLLM's own, so they need other keys in its cache."""
        super().check_and_update_config(vllm_config)
        vllm_config.additional_config["unisono"] = True

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "_unisono_vllm.communicator.UnisonoCommunicator"

    @classmethod
    def use_custom_op_collectives(cls) -> bool:
        """Keeps collectives blocking in a compiled model. Traced, each would become async.

        An eager model is spared the dispatcher, which costs more than a small all-reduce.
        """
        from vllm.config import CompilationMode, get_current_vllm_config_or_none

        config = get_current_vllm_config_or_none()
        return config is None or config.compilation_config.mode != CompilationMode.NONE
