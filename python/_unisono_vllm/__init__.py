"""The entry points for vLLM. They do nothing, and load nothing, unless UNISONO_VLLM is on."""

from _unisono_torch.switch import is_on


def platform() -> str | None:
    if not is_on("UNISONO_VLLM"):
        return None
    from vllm.platforms import cpu_platform_plugin

    return cpu_platform_plugin() and "_unisono_vllm.cpu_platform.UnisonoPlatform"


def check() -> None:
    """vLLM ignores the errors of a platform plug-in, so this one raises them."""
    if not is_on("UNISONO_VLLM"):
        return
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        raise RuntimeError("UNISONO_VLLM needs a build of vLLM for CPUs")
    if current_platform.dist_backend != "unisono":
        raise RuntimeError(
            "UNISONO_VLLM is set, but vLLM has not loaded Unisono's platform. Unset "
            "VLLM_TARGET_DEVICE, with which it skips all platform plug-ins"
        )
