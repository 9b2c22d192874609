"""What each cloud needs beyond an address and a key. Reading it imports no SDK."""

from importlib.util import find_spec

from msgspec import Struct


class Cloud(Struct, frozen=True, kw_only=True):
    extra: str  # This extra of Workshop's installs `package`, which is imported as `module`.
    package: str
    module: str
    key_is_enough: bool = True  # The extra is needed only to sign in without a key.
    sign_in: str  # This is the advice when no credentials are found.
    credential_variables: tuple[str, ...]
    region_variables: tuple[str, ...] = ()
    project_variables: tuple[str, ...] = ()
    needs_url: bool = False  # Otherwise the SDK makes the address from the region.

    @property
    def is_installed(self) -> bool:
        try:
            return bool(find_spec(self.module))
        except ModuleNotFoundError:  # The module's parent is missing too.
            return False


def _microsoft(*key_variables: str) -> Cloud:
    return Cloud(
        extra="azure",
        package="azure-identity",
        module="azure.identity",
        sign_in=f"set {key_variables[0]}, or run `az login`",
        credential_variables=(*key_variables, "AZURE_CLIENT_SECRET"),
        needs_url=True,
    )


CLOUDS = {
    "bedrock": Cloud(
        extra="bedrock",
        package="boto3",
        module="boto3",
        key_is_enough=False,  # The library also decodes the stream.
        sign_in="set AWS_BEARER_TOKEN_BEDROCK or AWS_PROFILE, or run `aws configure`",
        credential_variables=(
            *("AWS_BEARER_TOKEN_BEDROCK", "AWS_ACCESS_KEY_ID"),
            *("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
        ),
        region_variables=("AWS_REGION", "AWS_DEFAULT_REGION"),
    ),
    "vertex": Cloud(
        extra="vertex",
        package="google-auth[requests]",
        module="google.auth",
        sign_in="run `gcloud auth application-default login`",
        credential_variables=(),  # Google's are in files.
        region_variables=("CLOUD_ML_REGION",),
        project_variables=("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT"),
    ),
    "foundry": _microsoft("ANTHROPIC_FOUNDRY_API_KEY"),
    "azure": _microsoft("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
}
