# The Julia examples of the manual's page run as one program. A package that was installed without
# the rest of the repository has no manual.
page = joinpath(@__DIR__, "..", "..", "..", "docs", "julia.md")
if isdir(dirname(page))
    @testset "the manual's examples" begin
        examples = [each[1] for each in eachmatch(r"```julia\n(.*?)```"s, read(page, String))]
        @test !isempty(examples)
        include_string(Module(), join(examples), page)
    end
end
