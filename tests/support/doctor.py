from inference_patches.serving import doctor


def examine(folder, gpus, typed="", speculation=None):
    """The diagnosis, and the options of the command if there is one."""
    diagnosis, command = doctor.examine(str(folder), typed.split(), gpus, speculation)
    return diagnosis, command and command.options


def messages(diagnosis, status):
    return " ".join(finding.message for finding in diagnosis.findings if finding.status == status)
